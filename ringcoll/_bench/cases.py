"""Each collective as ringcoll and MPI call it, on the same arrays, with the right answer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

import ringcoll as rc
from ringcoll._arrays.elements import Array
from ringcoll._bench.timing import Timed
from ringcoll._transport.mpi.library import load_mpi

DEFAULT_COLLECTIVES = ("allreduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all")
COLLECTIVES = (*DEFAULT_COLLECTIVES, "reduce", "gather", "scatter", "scan")
ONE_WAY = ("broadcast", "reduce", "gather", "scatter", "scan")


class Case(NamedTuple):
    ours: Timed
    plain: Timed
    persistent: Timed  # makes the request
    mpi_name: str
    x: Array | None  # None on a rank that gives no input
    out: Array | None
    expected: Array
    bus_factor: float  # as in nccl-tests

    def wrong(self, call: Timed) -> int:
        """How many elements one more call gets wrong, on all ranks."""
        if self.out is not None and self.out is not self.x:
            self.out.fill(-1)
        call()
        count = 0 if self.out is None else np.count_nonzero(self.out != self.expected)
        return int(load_mpi().COMM_WORLD.allreduce(count))


def rewriter(*inputs: Array | None) -> Timed:
    """It stores every byte again, which takes the cache lines back from the other ranks."""
    views = [x.view(np.uint8) for x in inputs if x is not None]

    def rewrite() -> None:
        for view in views:
            np.bitwise_or(view, 0, view)

    return rewrite


@contextmanager
def mpi_calls(name: str, plain: Timed, persistent: Timed) -> Iterator[dict[str, Timed]]:
    """The plain call, and the persistent one if the library has it. `name` is mpi4py's."""
    mpi, request = load_mpi(), None
    if (mpi.get_vendor()[0], name) != ("Intel MPI", "Allgather"):  # which crashes
        with suppress(NotImplementedError, mpi.Exception):
            request = persistent()
    if request is None:
        yield {"plain": plain}
        return

    def start_and_wait() -> None:
        request.Start()
        request.Wait()

    yield {"plain": plain, "persistent": start_and_wait}
    request.Free()


def make_case(collective: str, count: int, dtype: np.dtype[Any]) -> Case:
    """`count` is the whole tensor's, and divides by the rank count. The root is rank 0."""
    world = load_mpi().COMM_WORLD
    rank, ranks = world.rank, world.size
    share, spread, everyone = count // ranks, (ranks - 1) / ranks, range(ranks)

    # Small whole numbers, so that every order of summation gives the same answer.
    def total(sources: Iterable[int], length: int = count, start: int = 0) -> Array:
        period = sum((np.arange(61) + start + 7 * source) % 61 for source in sources)
        return np.tile(np.asarray(period).astype(dtype), length // 61 + 1)[:length]

    def joined(start: int) -> Array:
        return np.concatenate([total([source], share, start) for source in everyone])

    gathers, scatters = collective.endswith("gather"), collective.endswith("scatter")
    x: Any = total([rank], share if gathers else count)
    out: Any = np.zeros(share if scatters else count, dtype)
    if rank and collective in ("broadcast", "scatter"):
        x = None
    if rank and collective in ("reduce", "gather"):
        out = None
    if collective == "broadcast" and not rank:
        out = x

    def case(ours: Timed, plain: Timed, name: str, expected: Array, bus_factor: float) -> Case:
        def persistent() -> Any:
            return getattr(world, f"{name}_init")(*([out] if name == "Bcast" else [x, out]))

        return Case(ours, plain, persistent, name, x, out, expected, bus_factor)

    # Every call is one Python frame deep, for ringcoll and for MPI.
    match collective:
        case "allreduce":
            calls = lambda: rc.allreduce(x, out=out), lambda: world.Allreduce(x, out)
            return case(*calls, "Allreduce", total(everyone), 2 * spread)
        case "reduce_scatter":
            calls = (
                lambda: rc.reduce_scatter(x, out=out),
                lambda: world.Reduce_scatter_block(x, out),
            )
            expected = total(everyone, share, rank * share)
            return case(*calls, "Reduce_scatter_block", expected, spread)
        case "all_gather":
            calls = lambda: rc.all_gather(x, out=out), lambda: world.Allgather(x, out)
            return case(*calls, "Allgather", joined(0), spread)
        case "broadcast":
            calls = lambda: rc.broadcast(out, out=out), lambda: world.Bcast(out)
            return case(*calls, "Bcast", total([0]), 1)
        case "all_to_all":
            calls = lambda: rc.all_to_all(x, out=out), lambda: world.Alltoall(x, out)
            return case(*calls, "Alltoall", joined(rank * share), spread)
        case "reduce":
            calls = lambda: rc.reduce(x, out=out), lambda: world.Reduce(x, out)
            return case(*calls, "Reduce", total(everyone), 1)
        case "gather":
            calls = lambda: rc.gather(x, out=out), lambda: world.Gather(x, out)
            return case(*calls, "Gather", joined(0), spread)
        case "scatter":
            calls = lambda: rc.scatter(x, out=out), lambda: world.Scatter(x, out)
            return case(*calls, "Scatter", total([0], share, rank * share), spread)
        case _:
            calls = lambda: rc.scan(x, out=out), lambda: world.Scan(x, out)
            return case(*calls, "Scan", total(range(rank + 1)), 1)
