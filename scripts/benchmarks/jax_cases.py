"""A float32 allreduce in JAX, beside the NumPy call and mpi4jax if it is installed.

ringcoll run -n 2 scripts/benchmarks/jax_cases.py

JAX's cost of starting a compiled function with ordered effects is paid once, however many calls the
function makes. So each rival is timed alone in a function, and as one of a chain of calls.
"""

import importlib.util
from functools import partial

import jax
import numpy as np

import ringcoll as rc
import ringcoll.jax as rj
from ringcoll._bench.timing import race

CHAIN = 16
rank, ranks = rc.rank(), rc.size()
libraries = {"ringcoll.jax": rj.allreduce}
if importlib.util.find_spec("mpi4jax"):
    import mpi4jax
    from mpi4py import MPI

    libraries["mpi4jax"] = partial(mpi4jax.allreduce, op=MPI.SUM)


def chained(allreduce, calls):
    def chain(x):
        for _ in range(calls):
            x = allreduce(x)
        return x

    return chain


def finished(function, x):
    return function(x).block_until_ready()


def report(size, calls):
    x = np.full(size // 4, rank + 1, np.float32)
    on_device = jax.numpy.array(x)
    rivals = {"NumPy": partial(chained(rc.allreduce, calls), x)}
    for name, allreduce in libraries.items():
        rivals[f"{name}, jit"] = partial(finished, jax.jit(chained(allreduce, calls)), on_device)
    if calls == 1:
        rivals["ringcoll.jax, eager"] = partial(finished, rj.allreduce, on_device)
    for rival in rivals.values():
        np.testing.assert_allclose(rival(), (ranks + 1) / 2 * float(ranks) ** calls, rtol=1e-5)
    times = race(rivals)
    if rank == 0:
        print(f"{size} bytes, {calls} per function")
        for name, seconds in times.items():
            ratio = seconds / times["NumPy"]
            print(f"  {name:22}{seconds / calls * 1e6:10.1f} µs a call {ratio:8.2f} x NumPy's time")


for size in (16, 1 << 20, 16 << 20):
    for calls in (1, CHAIN):
        report(size, calls)
