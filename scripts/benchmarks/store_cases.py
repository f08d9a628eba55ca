"""A ring from a store and one over MPI, in turn within one job. For compare.py.

store_cases.py SAMPLES
"""

import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from workloads import REWRITE_BYTES, race, report

import ringcoll as rc
from ringcoll._bench.report import size_text
from ringcoll._runtime.launcher import launched
from ringcoll.torch._group import Group

samples, (rank, size, *_) = int(sys.argv[1]), launched()
folder = Path(tempfile.gettempdir(), f"ringcoll-store-cases-{os.environ['MASTER_PORT']}")
# Before MPI has started, so that it is the ring of a program that has none.
rings = {"store": rc.Ring.from_store(folder, rank, size), "MPI": rc.Ring()}
if rank == 0:
    folder.rmdir()

for name in ("allreduce", "all_gather"):
    for count in (4, 1 << 10, 1 << 16, 1 << 22):
        x, collective = np.ones(count, np.float32), getattr(rc, name)
        out = collective(x)
        rivals = {key: partial(collective, x, out=out, comm=ring) for key, ring in rings.items()}
        assert all(rival().sum(dtype=float) == size * count for rival in rivals.values())
        rewrite = partial(x.fill, 1) if x.nbytes >= REWRITE_BYTES else None
        seconds = race(rivals, samples, rewrite=rewrite, barriers=bool(rewrite))
        report(f"`{name}`, {size_text(x.nbytes)}", seconds)


def there_and_back(group, x):
    for method in (group.send, group.recv)[:: -1 if rank else 1]:
        method([x], 1 - rank).wait()
    return x


groups = {key: Group(ring, dist.HashStore()) for key, ring in rings.items()}
for count in (4, 1 << 16, 1 << 22):
    rivals = {k: partial(there_and_back, g, torch.ones(count) - rank) for k, g in groups.items()}
    assert all(rival().all() for rival in rivals.values())
    report(
        f"torch's `send` and `recv`, there and back, {size_text(4 * count)}", race(rivals, samples)
    )
