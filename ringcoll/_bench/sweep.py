"""One row of the benchmark: a collective at one size, checked and timed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import ringcoll as rc
from ringcoll._arrays.elements import Array
from ringcoll._bench.timing import race
from ringcoll._runtime.mpi import load_mpi

COLLECTIVES = ("allreduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all")
DTYPES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")


class Row(NamedTuple):
    collective: str
    bytes: int
    time_us: float
    algbw_gbs: float
    busbw_gbs: float
    wrong: int
    mpi_us: float | None
    mpi_wrong: int | None
    local_add_us: float


class _Case(NamedTuple):
    ours: Callable[[], Array]
    theirs: Callable[[], None]
    their_output: Array
    expected: Array
    bus_factor: float


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def measure(collective: str, size: int, dtype: np.dtype[Any], samples: int) -> Row:
    """`size` is the whole tensor's: the larger of input and output, as in nccl-tests."""
    world = load_mpi().COMM_WORLD
    count = max(size // dtype.itemsize // world.size, 1) * world.size
    case = _case(collective, count, dtype)
    a, b, total = (np.ones(count, dtype) for _ in range(3))
    rivals: dict[str, Callable[[], Any]] = {"ours": case.ours, "add": lambda: np.add(a, b, total)}
    # MPI libraries have no half-precision type in common.
    if dtype.itemsize > 2:
        rivals["mpi"] = case.theirs
    seconds = race(rivals, samples)

    def wrong(result: Array) -> int:
        return int(world.allreduce(np.count_nonzero(result != case.expected)))

    algbw = a.nbytes / seconds["ours"] / 1e9
    return Row(
        collective,
        a.nbytes,
        seconds["ours"] * 1e6,
        algbw,
        algbw * case.bus_factor,
        wrong(case.ours()),
        seconds["mpi"] * 1e6 if "mpi" in seconds else None,
        wrong(case.their_output) if "mpi" in seconds else None,
        seconds["add"] * 1e6,
    )


def _case(collective: str, count: int, dtype: np.dtype[Any]) -> _Case:
    world = load_mpi().COMM_WORLD
    rank, ranks = world.rank, world.size
    share, spread = count // ranks, (ranks - 1) / ranks
    own = slice(rank * share, (rank + 1) * share)

    # Small whole numbers, so that every order of summation gives the same answer.
    def periodic(*sources: int) -> Array:
        period = sum((np.arange(61) + 7 * source) % 61 for source in sources)
        return np.tile(np.asarray(period).astype(dtype), count // 61 + 1)[:count]

    x = periodic(rank)
    length = share if collective == "reduce_scatter" else count
    out, theirs = np.zeros(length, dtype), np.zeros(length, dtype)
    if collective == "allreduce":
        calls = lambda: rc.allreduce(x, out=out), lambda: world.Allreduce(x, theirs)
        return _Case(*calls, theirs, periodic(*range(ranks)), 2 * spread)
    if collective == "reduce_scatter":
        calls = lambda: rc.reduce_scatter(x, out=out), lambda: world.Reduce_scatter_block(x, theirs)
        return _Case(*calls, theirs, periodic(*range(ranks))[own], spread)
    if collective == "broadcast":
        out[:] = theirs[:] = x
        calls = lambda: rc.broadcast(out, out=out), lambda: world.Bcast(theirs)
        return _Case(*calls, theirs, periodic(0), 1)
    expected = np.concatenate([periodic(source)[own] for source in range(ranks)])
    if collective == "all_to_all":
        calls = lambda: rc.all_to_all(x), lambda: world.Alltoall(x, theirs)
        return _Case(*calls, theirs, expected, spread)
    x = x[:share].copy()
    expected = np.concatenate([periodic(source)[:share] for source in range(ranks)])
    calls = lambda: rc.all_gather(x, out=out), lambda: world.Allgather(x, theirs)
    return _Case(*calls, theirs, expected, spread)
