"""Cases that `ringcoll bench` does not sweep: axes, half precision, groups, Adasum, memory, halos.

python scripts/benchmarks/fair.py scripts/benchmarks/cases.py [CASE ...]
"""

import resource
import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import cycle

import ml_dtypes
import numpy as np
from mpi4py import MPI
from workloads import resnet50_shapes

import ringcoll as rc
from ringcoll._bench.cases import mpi_calls, rewriter
from ringcoll._bench.report import size_text
from ringcoll._bench.timing import REWRITE_BYTES, race

MIB = 1 << 20
world = MPI.COMM_WORLD
TOTAL = sum(range(1, world.size + 1))


def filled(shape, dtype=np.float32):
    return np.full(shape, world.rank + 1, dtype)


def compare(title, rivals, inputs, checks=(), mpi=None):
    """Print each rival's time as a multiple of the first's. `checks` are (array, value) pairs.

    `mpi` is a method's name and its arguments. The faster of its two forms counts.
    """
    large = sum(x.nbytes for x in inputs) >= REWRITE_BYTES
    timed = partial(race, samples=9, rewrite=rewriter(*inputs) if large else None, barriers=large)
    if mpi:
        name, *buffers = mpi
        plain, persistent = (partial(getattr(world, name + end), *buffers) for end in ("", "_init"))
        with mpi_calls(name, lambda: plain(), persistent) as theirs:
            seconds = timed(rivals | theirs)
        seconds["MPI"] = min(map(seconds.pop, theirs))
    else:
        seconds = timed(rivals)
    assert all((array == value).all() for array, value in checks), f"wrong result in {title}"
    base = next(iter(seconds.values()))
    times = [f"{name} {each * 1e6:.2f} us ({each / base:.2f}x)" for name, each in seconds.items()]
    if world.rank == 0:
        print(f"{title}: {', '.join(times)}", flush=True)


def memory():
    x = filled(256 * MIB)
    rc.barrier()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rc.allreduce(x, out=x)
    extra = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    assert x.min() == x.max() == TOTAL
    part = x[: 25 * MIB]
    rivals = {
        "100 MiB": lambda: rc.allreduce(part, out=part),
        "1 GiB": lambda: rc.allreduce(x, out=x),
    }
    compare(f"in place, {extra:.1f} MiB extra", rivals, [x])


def allreduce(size):
    x, ours, theirs = (filled(size // 4) for _ in range(3))
    rivals = {
        "ringcoll": lambda: rc.allreduce(x, out=ours),
        "without out=": lambda: rc.allreduce(x),
        "local add": lambda: np.add(x, ours, out=spare),
    }
    spare = filled(size // 4)
    checks = [(ours, TOTAL), (theirs, TOTAL)]
    compare(f"allreduce {size_text(size)}", rivals, [x], checks, ("Allreduce", x, theirs))


def axes(size):
    x = filled((size // 4 // 4096, 4096))
    rows, columns, theirs = rc.reduce_scatter(x), rc.reduce_scatter(x, -1), rc.reduce_scatter(x)
    rivals = {
        "axis 0": lambda: rc.reduce_scatter(x, out=rows),
        "last axis": lambda: rc.reduce_scatter(x, -1, out=columns),
    }
    checks, mpi = [(rows, TOTAL), (columns, TOTAL)], ("Reduce_scatter_block", x, theirs)
    compare(f"reduce_scatter {size_text(size)}", rivals, [x], checks, mpi)
    wholes = [np.zeros_like(x) for _ in range(3)]
    rivals = {
        "axis 0": lambda: rc.all_gather(rows, out=wholes[0]),
        "last axis": lambda: rc.all_gather(columns, -1, out=wholes[1]),
    }
    checks, mpi = [(whole, TOTAL) for whole in wholes], ("Allgather", theirs, wholes[2])
    compare(f"all_gather {size_text(size)}", rivals, [rows, columns, theirs], checks, mpi)


def halves(size):
    dtypes = (np.float32, np.float16, ml_dtypes.bfloat16)
    pairs = [(filled(size // 4, dtype), filled(size // 4, dtype)) for dtype in dtypes]
    rivals = {x.dtype.name: lambda x=x, out=out: rc.allreduce(x, out=out) for x, out in pairs}
    inputs = [x for x, _ in pairs]
    compare(f"{size // 4} elements", rivals, inputs, [(out, TOTAL) for _, out in pairs])


def group(name):
    shapes = resnet50_shapes() if name == "ResNet-50" else [(256,)] * 1000
    xs, outs, theirs = ([filled(shape) for shape in shapes] for _ in range(3))
    flat, flat_out = (filled(sum(x.size for x in xs)) for _ in range(2))
    rivals = {
        "grouped": lambda: rc.grouped_allreduce(xs, out=outs),
        "flat": lambda: rc.allreduce(flat, out=flat_out),
        "MPI loop": lambda: list(map(world.Allreduce, xs, theirs)),
    }
    compare(name, rivals, [*xs, flat], [(out, TOTAL) for out in outs + theirs])


def new_lengths(kind):
    """A group of 100 whose lengths come again only after 5,000 calls, beside one that repeats."""
    values = filled(512)
    if kind == "tensors":
        values = import_module("torch").from_numpy(values)
    views, draw = [values[:length] for length in range(512)], np.random.default_rng(0)
    groups = [[views[n] for n in draw.integers(1, 512, 100)] for _ in range(5000)]
    typical = sorted(groups, key=lambda xs: sum(map(len, xs)))[len(groups) // 2]
    fresh = cycle(groups)
    rivals = {
        "repeat": lambda: rc.grouped_allreduce(typical),
        "new lengths": lambda: rc.grouped_allreduce(next(fresh)),
    }
    checks = [(np.asarray(x), TOTAL) for rival in rivals.values() for x in rival()]
    compare(f"a group of 100 {kind}", rivals, [], checks)


def adasum(size):
    x, summed, adapted = (np.ones(size // 4, np.float32) for _ in range(3))
    adapted[:] = 0
    rivals = {
        "Sum": lambda: rc.allreduce(x, out=summed),
        "Adasum": lambda: rc.allreduce(x, op=rc.Adasum, out=adapted),
    }
    compare(size_text(size), rivals, [x], [(summed, world.size), (adapted, 1)])


def halo(late_seconds):
    """A step whose halo message is sent while its receiver is already in the allreduce."""
    message, one, total = filled(16 << 10), np.ones(1), np.zeros(1)

    def step(allreduce):
        request = MPI.REQUEST_NULL if world.rank else world.Irecv(message, 1)
        if world.rank == 1:
            end = time.perf_counter() + late_seconds
            while time.perf_counter() < end:
                pass
            world.Send(message, 0)
        allreduce()
        request.Wait()

    ours = np.zeros(1)
    rivals = {
        "MPI": partial(step, lambda: world.Allreduce(one, total)),
        "ringcoll": partial(step, lambda: rc.allreduce(one, out=ours)),
    }
    checks = [(total, world.size), (ours, world.size)]
    compare(f"halo of 64 KiB, {late_seconds * 1e6:g} us late", rivals, [one], checks)


# Memory goes first: a process's peak never comes down.
CASES = {
    memory: [()],
    allreduce: [(size,) for size in (16, 1024, MIB, 8 * MIB, 64 * MIB, 256 * MIB)],
    axes: [(8 * MIB,), (64 * MIB,), (256 * MIB,)],
    halves: [(1024,), (MIB,), (64 * MIB,)],
    group: [("ResNet-50",), ("1,000 of 1 KiB",)],
    new_lengths: [("arrays",), *[("tensors",)] * bool(find_spec("torch"))],
    adasum: [(64 * MIB,)],
    halo: [(0,), (1e-4,), (0.03,)],
}

if __name__ == "__main__":
    for case, runs in CASES.items():
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            for arguments in runs:
                case(*arguments)
