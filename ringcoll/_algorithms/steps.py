"""The words that algorithms are written in.

A chunk is one rank's share of the data, and a step is what one rank does with one chunk.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

# In place of a rank, as a source: this rank's input, and what the previous step kept.
INPUT, KEPT = -1, -2


class Position:
    """One rank's place in the ring. `hosts` lists each host's ranks, in the ring's order."""

    def __init__(self, rank: int, hosts: tuple[tuple[int, ...], ...]) -> None:
        self.rank, self.hosts = rank, hosts
        self.order = tuple(rank for host in hosts for rank in host)
        self.size = len(self.order)
        self._index = self.order.index(rank)
        self.left, self.right = self.behind(1), self.ahead(1)

    def ahead(self, places: int) -> int:
        return self.order[(self._index + places) % self.size]

    def behind(self, places: int) -> int:
        return self.ahead(-places)

    @cached_property
    def others(self) -> tuple[int, ...]:
        """From the right-hand neighbour round to the left-hand one."""
        return tuple(self.ahead(places) for places in range(1, self.size))

    @cached_property
    def host(self) -> int:
        return next(index for index, ranks in enumerate(self.hosts) if self.rank in ranks)


class Source(NamedTuple):
    """Who sends a value, and how many ranks' terms are already reduced into it."""

    rank: int
    terms: int = 1


OWN = Source(INPUT)
Terms = tuple[Source, ...]


class Step(NamedTuple):
    """Reduce each of `sums` from left to right, then those results; keep or send the value."""

    chunk: int  # of the input
    sums: tuple[Terms, ...]
    place: int | None = None  # the chunk of the output that keeps the value
    targets: tuple[int, ...] = ()

    @property
    def sources(self) -> list[Source]:
        return [source for each in self.sums for source in each]

    @property
    def senders(self) -> list[int]:
        return [source.rank for source in self.sources if source.rank != INPUT]


Steps = Iterator[Step]


def send(chunk: int, *targets: int) -> Step:
    return Step(chunk, ((OWN,),), None, targets)


def keep(chunk: int) -> Step:
    return Step(chunk, ((OWN,),), chunk)


def send_kept(chunk: int, *targets: int) -> Step:
    return Step(chunk, ((Source(KEPT),),), None, targets)


def receive_reduce_send(chunk: int, source: Source, *targets: int) -> Step:
    return Step(chunk, ((source, OWN),), None, targets)


def receive_reduce_keep(chunk: int, *sources: Source) -> Step:
    return Step(chunk, ((*sources, OWN),), chunk)


def receive_keep_send(chunk: int, source: int, *targets: int) -> Step:
    return Step(chunk, ((Source(source),),), chunk, targets)


def receive_keep(chunk: int, source: int) -> Step:
    return receive_keep_send(chunk, source)


def terms_of(ranks: Iterable[int], me: Position) -> Terms:
    return tuple(OWN if rank == me.rank else Source(rank) for rank in ranks)


def ending_on(last: int, ranks: tuple[int, ...]) -> tuple[int, ...]:
    """`ranks` rotated: the order in which a ring adds the terms of a chunk that ends on `last`."""
    start = ranks.index(last) + 1
    return ranks[start:] + ranks[:start]
