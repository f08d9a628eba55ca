"""One peer at every size, interleaved with ringcoll where that can be imported. For compare.py.

sweep_peer.py mpi|gloo|horovod LARGEST_BYTES COLLECTIVE...
"""

import os
import sys
import tempfile
from functools import partial

import numpy as np
from mpi4py import MPI
from workloads import race_and_report

peer, largest, collectives = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
world = MPI.COMM_WORLD

if peer == "horovod":
    import horovod.torch as hvd
    import torch

    hvd.init()
else:
    import ringcoll as rc
if peer == "gloo":
    import torch
    import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    folder = tempfile.TemporaryDirectory()
    address = f"file://{world.bcast(folder.name)}/store"
    dist.init_process_group("gloo", address, rank=world.rank, world_size=world.size)


def their_call(collective, x, out):
    """With its output preallocated, or in place, wherever the peer allows it."""
    if peer == "mpi":
        return {
            "allreduce": lambda: world.Allreduce(x, out),
            "reduce_scatter": lambda: world.Reduce_scatter_block(x, out),
            "all_gather": lambda: world.Allgather(x, out),
        }[collective]
    x, out = torch.from_numpy(x), torch.from_numpy(out)
    if peer == "gloo":
        return {
            "allreduce": partial(dist.all_reduce, out),
            "reduce_scatter": partial(dist.reduce_scatter_tensor, out, x),
            "all_gather": partial(dist.all_gather_into_tensor, out, x),
        }[collective]
    return {
        "allreduce": partial(hvd.allreduce_, out, name=f"a{len(x)}", op=hvd.Sum),
        "reduce_scatter": partial(hvd.reducescatter, x, name=f"r{len(x)}", op=hvd.Sum),
        "all_gather": partial(hvd.allgather, x, name=f"g{len(x)}"),
    }[collective]


def measure(collective, count):
    share = count // world.size
    x = np.full(share if collective == "all_gather" else count, world.rank + 1, np.float32)
    expected = np.full(share if collective == "reduce_scatter" else count, 0, np.float32)
    expected[:] = sum(range(1, world.size + 1))
    if collective == "all_gather":
        expected[:] = np.repeat(np.arange(1, world.size + 1), share)
    ours, theirs = np.full_like(expected, 0), np.full_like(expected, 0)
    rivals = {"peer": their_call(collective, x, theirs)}
    if peer != "horovod":
        function = getattr(rc, collective)
        rivals["ringcoll"] = lambda: function(x, out=ours)
    race_and_report([collective, 4 * count], rivals, 9 if world.size == 2 else 5)
    theirs[:] = world.rank + 1
    result = rivals["peer"]()
    assert np.array_equal(theirs if peer != "horovod" else result, expected)
    assert peer == "horovod" or np.array_equal(ours, expected)


for collective in collectives:
    size = 16
    while size <= largest:
        measure(collective, size // 4)
        size *= 4
if peer == "gloo":
    dist.destroy_process_group()
    world.Barrier()
