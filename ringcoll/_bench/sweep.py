"""One row of the benchmark: a collective at one size, checked and timed."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from ringcoll._bench.cases import ONE_WAY, make_case, mpi_calls, rewriter
from ringcoll._bench.timing import REWRITE_BYTES, Timed, race
from ringcoll._ring import communicator_for
from ringcoll._transport.mpi.library import load_mpi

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
    mpi_call: str | None  # "plain" or "persistent", whichever was faster


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def measure(
    collective: str,
    size: int,
    dtype: np.dtype[Any],
    samples: int,
    sample_seconds: float = 0.003,
    with_mpi: bool = True,
) -> Row:
    """`size` is the whole tensor's: the larger of input and output, as in nccl-tests."""
    world = load_mpi().COMM_WORLD
    count = max(size // dtype.itemsize // world.size, 1) * world.size
    size = count * dtype.itemsize
    case = make_case(collective, count, dtype)
    rewrite = rewriter(case.x) if size >= REWRITE_BYTES else None
    # Without barriers, MPI's senders run many one-way calls ahead, and one rank's rewriting counts
    # in another's call. But ranks that share a core leave a barrier a time slice apart.
    crowded = world.allreduce(communicator_for(None, "bench").topology.crowded)
    barriers = collective in ONE_WAY or bool(rewrite and not crowded)
    # MPI libraries have no half-precision type in common.
    calls = mpi_calls(case.mpi_name, case.plain, case.persistent)
    with calls if with_mpi and dtype.itemsize > 2 else nullcontext(dict[str, Timed]()) as theirs:
        rivals = {"ours": case.ours, **theirs}
        seconds = race(rivals, samples, sample_seconds, rewrite=rewrite, barriers=barriers)
        mpi_wrong = {name: case.wrong(call) for name, call in theirs.items()}
    # A wrong call cannot be the faster one, and Intel MPI's persistent scatter can be wrong.
    best = min(theirs, key=lambda name: (mpi_wrong[name], seconds[name]), default=None)
    algbw = size / seconds["ours"] / 1e9
    return Row(
        collective,
        size,
        seconds["ours"] * 1e6,
        algbw,
        algbw * case.bus_factor,
        case.wrong(case.ours),
        seconds[best] * 1e6 if best else None,
        mpi_wrong[best] if best else None,
        _local_add_seconds(count, dtype, min(samples, 3)) * 1e6,
        best,
    )


def _local_add_seconds(count: int, dtype: np.dtype[Any], samples: int) -> float:
    a, b, total = (np.ones(count, dtype) for _ in range(3))
    return race({"add": lambda: np.add(a, b, total)}, samples, 0.001)["add"]
