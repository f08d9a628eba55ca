"""How near one host comes to the speed of its memory, at any address. For compare.py.

memory_cases.py SAMPLES
"""

import mmap
import sys
from functools import partial

import numpy as np
from workloads import report

import ringcoll as rc
from ringcoll._bench.cases import rewriter
from ringcoll._bench.timing import race

OFFSETS = [(0, 0), (16, 16), (16, 32), (32, 16), (0, 16), (16, 0), (48, 64), (1024, 3072)]
samples, rank, ranks = int(sys.argv[1]), rc.rank(), rc.size()


def beside_an_add(title, empty, comm=None):
    """Every rank adds at once, two arrays into a third."""
    x, out, other = (empty(2 << 20, np.float32) for _ in range(3))
    x[:], other[:] = rank + 1, 1
    rivals = {
        "add": lambda: np.add(x, other, out),
        "allreduce": lambda: rc.allreduce(x, out=out, comm=comm),
    }
    report(title, race(rivals, samples, 0.01, rewrite=rewriter(x), barriers=True))
    out.fill(0)
    assert (rivals["allreduce"]() == sum(range(1, ranks + 1))).all()


def offsets(count=128 << 10):
    """Every pair of offsets uses the same pages."""
    inputs, outputs = (
        np.frombuffer(mmap.mmap(-1, 4 * length + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.float32)
        for length in (count, count * ranks)
    )
    inputs[:] = rank + 1
    rivals = {
        f"{x}, {out}": partial(
            rc.all_gather, inputs[x // 4 :][:count], out=outputs[out // 4 :][: count * ranks]
        )
        for x, out in OFFSETS
    }
    report("offsets", race(rivals, samples, rewrite=rewriter(inputs), barriers=True))
    for rival in rivals.values():
        outputs.fill(0)
        assert (rival() == np.arange(1, ranks + 1).repeat(count)).all()


with rc.Ring(single_copy="never") as ring:
    beside_an_add("ordinary arrays, `RINGCOLL_SINGLE_COPY=never`", np.empty, ring)
beside_an_add("ordinary arrays", np.empty)
beside_an_add("arrays from `rc.empty`", rc.empty)
offsets()
