"""The same mpi4py call on a plain communicator and on a wrapped one, in turn.

python scripts/benchmarks/fair.py scripts/benchmarks/mpi4py_cases.py SAMPLES [SWEEP ...]
"""

import sys
from functools import partial

import numpy as np
from mpi4py import MPI
from workloads import report

from ringcoll._bench.cases import rewriter
from ringcoll._bench.timing import REWRITE_BYTES, race
from ringcoll.mpi4py import wrap

SAMPLES, SIZES = int(sys.argv[1]), [16 * 4**power for power in range(12)]
world = MPI.COMM_WORLD
rank, ranks = world.rank, world.size
COMMS = {"MPI": world, "ringcoll": wrap(world)}


def compare(title, call, out=None, x=None, comms=COMMS):
    """`call` takes the communicator, and gives its result or leaves it in `out`."""
    results = []
    for comm in comms.values():
        if out is not None:
            out.fill(-1)
        result = call(comm)
        results.append(result if out is None else out.copy())
    np.testing.assert_equal(*results)
    is_large = x is not None and x.nbytes >= REWRITE_BYTES
    rivals = {name: partial(call, comm) for name, comm in comms.items()}
    rewrite = rewriter(x) if is_large else None
    report(title, race(rivals, SAMPLES, rewrite=rewrite, barriers=is_large))


def terms(size):
    return np.arange(size // 4, dtype=np.float32) % 1000 + rank


def sweep(name, size):
    """The size is that of the larger buffer."""
    whole, part = terms(size), terms(size // ranks)
    counts, other = [len(part)] * ranks, np.empty_like(whole)
    call, x, out = {
        "Allreduce": (lambda comm: comm.Allreduce(whole, other), whole, other),
        "Reduce_scatter_block": (lambda comm: comm.Reduce_scatter_block(whole, part), whole, part),
        "Allgather": (lambda comm: comm.Allgather(part, whole), part, whole),
        "Allgatherv": (lambda comm: comm.Allgatherv(part, [whole, counts]), part, whole),
        "Alltoall": (lambda comm: comm.Alltoall(whole, other), whole, other),
        "Alltoallv": (lambda comm: comm.Alltoallv([whole, counts], [other, counts]), whole, other),
        "allreduce": (lambda comm: comm.allreduce(whole), whole, None),
        "allgather": (lambda comm: comm.allgather(part), part, None),
    }[name]
    compare(f"{name} {size}", call, out, x)


def single_calls():
    x, y, both = terms(16), terms(16), terms(16 * ranks)
    pair = MPI.FLOAT.Create_contiguous(2).Commit()
    numbers, record = [rank + 0.5] * ranks, {"rank": rank}
    located, best = np.array([(rank, rank)], "i,i"), np.zeros(2, "i")
    spaced = [terms(32 * ranks), ([4] * ranks, range(0, 8 * ranks, 8))]
    unused = {name: comm.Dup() for name, comm in COMMS.items()}
    compare("`Barrier`", lambda comm: comm.Barrier())
    compare("`allreduce` of a float", lambda comm: comm.allreduce(1.5))
    compare("`allgather` of an int", lambda comm: comm.allgather(rank))
    compare("`allgather` of a dict", lambda comm: comm.allgather(record))
    compare("`alltoall` of floats", lambda comm: comm.alltoall(numbers))
    compare("`Allgatherv` with gaps", lambda comm: comm.Allgatherv(x, spaced), spaced[0])
    compare("to MPI: a derived type", lambda comm: comm.Allgather([x, pair], [both, pair]), both)
    mixed = [x, pair] if rank else x
    compare("to MPI: the same on one rank", lambda comm: comm.Allgather(mixed, both), both)
    pairs = [located, MPI.INT_INT], [best, MPI.INT_INT], MPI.MAXLOC
    compare("to MPI: `MAXLOC`", lambda comm: comm.Allreduce(*pairs), best)
    compare("to MPI: `allreduce` of lists", lambda comm: comm.allreduce(numbers))
    compare("to MPI: `0 + 1.5`", lambda comm: comm.allreduce(1.5 if rank else 0))
    compare("not carried: `Iallreduce`", lambda comm: comm.Iallreduce(x, y).Wait(), y)
    peer = ranks - 1 - rank
    compare("not carried: `Sendrecv`", lambda comm: comm.Sendrecv(x, peer, 0, y), y, comms=unused)
    compare("not carried: `Split`, `Free`", lambda comm: comm.Split().Free())


for name in sys.argv[2:]:
    for size in SIZES:
        if size <= 8 << 20 or not name.islower():
            sweep(name, size)
    if name.islower():
        sweep(name, 8 << 20)
if not sys.argv[2:]:
    single_calls()
