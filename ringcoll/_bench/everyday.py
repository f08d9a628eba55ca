"""Calls as programs make them, beside what an mpi4py user would write. None has `out=`."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count, cycle, islice, repeat
from typing import Any, NamedTuple

import numpy as np

import ringcoll as rc
from ringcoll._arrays.elements import Array
from ringcoll._bench.timing import race
from ringcoll._transport.mpi.library import load_mpi

_LONGEST = 4000
_CHECKS = 20


class EverydayRow(NamedTuple):
    call: str
    time_us: float
    mpi_us: float
    wrong: int  # calls whose result was not mpi4py's


class _Case(NamedTuple):
    title: str
    arguments: Callable[[], Iterable[Any]]  # one for each call
    ours: Callable[[Any], Any]
    theirs: list[Callable[[Any], Any]]  # the fastest of these counts


def measure_everyday(samples: int) -> Iterator[EverydayRow]:
    world = load_mpi().COMM_WORLD
    for title, arguments, ours, theirs in _cases(world):
        functions = {"ours": ours} | {str(index): each for index, each in enumerate(theirs)}
        timed = {key: map(each, arguments()).__next__ for key, each in functions.items()}
        # So few calls that no length comes twice.
        seconds = race(timed, samples, most_calls=_LONGEST)
        checked = islice(arguments(), _CHECKS)
        wrong = sum(not _equal(ours(each), their(each)) for each in checked for their in theirs)
        time = seconds.pop("ours")
        yield EverydayRow(title, time * 1e6, min(seconds.values()) * 1e6, world.allreduce(wrong))


def _equal(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, dict):
        return all(np.array_equal(ours[key], value) for key, value in theirs.items())
    return np.array_equal(ours, theirs)


def _cases(world: Any) -> list[_Case]:
    rank, ranks = world.rank, world.size
    values = np.arange(_LONGEST, dtype=np.float32) + rank
    kib, column = values[:256].copy(), values[:256].reshape(16, 16)[:, 3]
    shared, own = np.random.default_rng(0), np.random.default_rng(rank + 1)
    lengths = (shared.permutation(_LONGEST) + 1).tolist()
    own_lengths = own.integers(1, _LONGEST + 1, _LONGEST).tolist()
    own_sizes = own.integers(0, _LONGEST // ranks + 1, (_LONGEST, ranks))

    def pieces(lengths: Iterable[int]) -> Iterator[Array]:
        return (values[:length] for length in cycle(lengths))

    def splits() -> Iterator[tuple[Array, list[int]]]:
        return ((values[: sum(sizes)], sizes) for sizes in map(np.ndarray.tolist, cycle(own_sizes)))

    def allreduce(x: Array) -> Array:
        out = np.empty_like(x)
        world.Allreduce(x, out)
        return out

    def allreduce_number(number: float) -> Any:
        out = np.empty(1)
        world.Allreduce(np.array([number]), out)
        return out[0]

    def allreduce_strided(x: Array) -> Array:
        out = np.empty(x.shape, x.dtype)
        world.Allreduce(np.ascontiguousarray(x), out)
        return out

    def allreduce_unnamed(_: str) -> Array:
        out: Array = np.empty_like(kib)
        world.Allreduce(kib, out)
        return out

    def all_gather(x: Array) -> Array:
        counts = np.empty(ranks, int)
        world.Allgather(np.array([len(x)]), counts)
        lengths = counts.tolist()
        out = np.empty(sum(lengths), x.dtype)
        world.Allgatherv(x, [out, lengths])
        return out

    def all_to_all(split: tuple[Array, list[int]]) -> Array:
        (x, sizes), counts = split, np.empty(ranks, int)
        world.Alltoall(np.array(sizes), counts)
        lengths = counts.tolist()
        out = np.empty(sum(lengths), x.dtype)
        world.Alltoallv([x, sizes], [out, lengths])
        return out

    def start_and_wait(x: Array) -> Array:
        out = np.empty_like(x)
        world.Iallreduce(x, out).Wait()
        return out

    def ours(x: Any) -> Any:
        return rc.allreduce(x)

    numbers = [allreduce_number, lambda number: world.allreduce(number)]
    return [
        _Case("allreduce of a Python float", lambda: repeat(rank + 0.5), ours, numbers),
        _Case("allreduce of an np.float64", lambda: repeat(np.float64(rank + 0.5)), ours, numbers),
        _Case("a strided column of 16 values", lambda: repeat(column), ours, [allreduce_strided]),
        _Case(
            "a dict of two 1 KiB arrays",
            lambda: repeat({"weight": kib, "bias": kib + 1}),
            lambda xs: rc.grouped_allreduce(xs),
            [lambda xs: {key: allreduce(x) for key, x in xs.items()}],
        ),
        _Case(
            "1 KiB with a new name each time",
            lambda: map("step {}".format, count()),
            lambda name: rc.allreduce(kib, name=name),
            [allreduce_unnamed],
        ),
        _Case("a new length each time, up to 4,000", lambda: pieces(lengths), ours, [allreduce]),
        _Case(
            "all_gather of lengths that differ by rank and call",
            lambda: pieces(own_lengths),
            lambda x: rc.all_gather(x),
            [all_gather],
        ),
        _Case(
            "all_to_all with new sizes each time",
            splits,
            lambda split: rc.all_to_all(split[0], sizes=split[1]),
            [all_to_all],
        ),
        _Case(
            "submit of a 1 KiB allreduce, then result",
            lambda: repeat(kib),
            lambda x: rc.submit(rc.allreduce, x).result(),
            [start_and_wait],
        ),
    ]
