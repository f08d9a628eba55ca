"""Cases that `ringcoll bench` does not sweep: axes, half precision, groups, Adasum, memory.

mpiexec -n 2 python scripts/benchmarks/cases.py [CASE ...]
"""

import resource
import sys

import ml_dtypes
import numpy as np
from mpi4py import MPI
from workloads import resnet50_shapes

import ringcoll as rc
from ringcoll._bench.report import size_text
from ringcoll._bench.timing import race

MIB = 1 << 20
world = MPI.COMM_WORLD
TOTAL = sum(range(1, world.size + 1))


def filled(shape, dtype=np.float32):
    return np.full(shape, world.rank + 1, dtype)


def compare(title, rivals, checks=()):
    """Print each rival's time as a multiple of the first's. `checks` are (array, value) pairs."""
    seconds = race(rivals)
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
    compare(f"in place, {extra:.1f} MiB extra", rivals)


def allreduce(size):
    x, ours, theirs = (filled(size // 4) for _ in range(3))
    rivals = {
        "ringcoll": lambda: rc.allreduce(x, out=ours),
        "MPI": lambda: world.Allreduce(x, theirs),
        "without out=": lambda: rc.allreduce(x),
        "local add": lambda: np.add(x, ours, out=spare),
    }
    spare = filled(size // 4)
    compare(f"allreduce {size_text(size)}", rivals, [(ours, TOTAL), (theirs, TOTAL)])


def axes(size):
    x = filled((size // 4 // 4096, 4096))
    rows, columns, theirs = rc.reduce_scatter(x), rc.reduce_scatter(x, -1), rc.reduce_scatter(x)
    rivals = {
        "axis 0": lambda: rc.reduce_scatter(x, out=rows),
        "last axis": lambda: rc.reduce_scatter(x, -1, out=columns),
        "MPI": lambda: world.Reduce_scatter_block(x, theirs),
    }
    compare(f"reduce_scatter {size_text(size)}", rivals, [(rows, TOTAL), (columns, TOTAL)])
    wholes = [np.zeros_like(x) for _ in range(3)]
    rivals = {
        "axis 0": lambda: rc.all_gather(rows, out=wholes[0]),
        "last axis": lambda: rc.all_gather(columns, -1, out=wholes[1]),
        "MPI": lambda: world.Allgather(theirs, wholes[2]),
    }
    compare(f"all_gather {size_text(size)}", rivals, [(whole, TOTAL) for whole in wholes])


def halves(size):
    dtypes = (np.float32, np.float16, ml_dtypes.bfloat16)
    pairs = [(filled(size // 4, dtype), filled(size // 4, dtype)) for dtype in dtypes]
    rivals = {x.dtype.name: lambda x=x, out=out: rc.allreduce(x, out=out) for x, out in pairs}
    compare(f"{size // 4} elements", rivals, [(out, TOTAL) for _, out in pairs])


def group(name):
    shapes = resnet50_shapes() if name == "ResNet-50" else [(256,)] * 1000
    xs, outs, theirs = ([filled(shape) for shape in shapes] for _ in range(3))
    flat, flat_out = (filled(sum(x.size for x in xs)) for _ in range(2))
    rivals = {
        "grouped": lambda: rc.grouped_allreduce(xs, out=outs),
        "flat": lambda: rc.allreduce(flat, out=flat_out),
        "MPI loop": lambda: list(map(world.Allreduce, xs, theirs)),
    }
    compare(name, rivals, [(out, TOTAL) for out in outs + theirs])


def adasum(size):
    x, summed, adapted = (np.ones(size // 4, np.float32) for _ in range(3))
    adapted[:] = 0
    rivals = {
        "Sum": lambda: rc.allreduce(x, out=summed),
        "Adasum": lambda: rc.allreduce(x, op=rc.Adasum, out=adapted),
    }
    compare(size_text(size), rivals, [(summed, world.size), (adapted, 1)])


# Memory goes first: a process's peak never comes down.
CASES = {
    memory: [()],
    allreduce: [(size,) for size in (16, 1024, MIB, 8 * MIB, 64 * MIB, 256 * MIB)],
    axes: [(8 * MIB,), (64 * MIB,), (256 * MIB,)],
    halves: [(1024,), (MIB,), (64 * MIB,)],
    group: [("ResNet-50",), ("1,000 of 1 KiB",)],
    adasum: [(64 * MIB,)],
}

if __name__ == "__main__":
    for case, runs in CASES.items():
        if case.__name__ in sys.argv or len(sys.argv) == 1:
            for arguments in runs:
                case(*arguments)
