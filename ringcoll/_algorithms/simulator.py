"""Plays all ranks' schedules without a network, with symbols in place of numbers."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from ringcoll._algorithms.schedule import Schedule, messages_in_flight
from ringcoll._algorithms.steps import INPUT, Source

MESSAGES_PER_PAIR = 8  # as in csrc/host.h


class Term(NamedTuple):
    rank: int
    chunk: int


@dataclass
class Report:
    """`kept[place, segment]` is a Term, or whatever `add` makes of two values."""

    kept: dict[tuple[int, int], Any] = field(default_factory=dict)
    sent: list[int] = field(default_factory=list)  # each message's target
    waits: int = 0  # the longest chain of messages that ends here


@dataclass
class _Message:
    value: Any
    terms: int
    segment: int
    waits: int
    unread: int


def simulate(
    schedules: Sequence[Schedule],
    segments: int = 1,
    add: Callable[[Any, Any], Any] = lambda left, right: (left, right),
    same_host: Callable[[int, int], bool] = lambda source, target: False,
) -> list[Report]:
    """Buffers are as few as a transport may have, and a deadlock raises AssertionError."""
    wires: dict[tuple[int, int], deque[_Message]] = defaultdict(deque)
    reports = [Report() for _ in schedules]

    def run(rank: int, schedule: Schedule, report: Report) -> Iterator[bool]:
        """Yields whether it has moved."""
        in_flight: deque[_Message] = deque()
        for index, segment in schedule.moves([segments] * len(schedule.steps)):
            step = schedule.steps[index]
            while not schedule.folds and not all(wires[each, rank] for each in step.senders):
                yield False

            def take(source: Source, chunk: int = step.chunk, segment: int = segment) -> Any:
                if source.rank == INPUT or schedule.folds:
                    assert source.rank == INPUT or schedules[source.rank].sends_payload
                    assert source.rank == INPUT or schedules[source.rank].unsent_chunk != chunk
                    return Term(rank if source.rank == INPUT else source.rank, chunk)
                message = wires[source.rank, rank].popleft()
                assert message.segment == segment
                assert schedule.is_partial(message.terms) == schedule.is_partial(source.terms)
                message.unread -= 1
                report.waits = max(report.waits, message.waits + 1)
                return message.value

            value = reduce(add, [reduce(add, map(take, each)) for each in step.sums])
            if step.place is not None:
                assert (step.place, segment) not in report.kept
                report.kept[step.place, segment] = value
            if step.targets:
                while len(in_flight) == messages_in_flight(schedule.depth):
                    if not in_flight[0].unread:
                        in_flight.popleft()
                    else:
                        yield False
                terms = sum(source.terms for source in step.sources)
                in_flight.append(_Message(value, terms, segment, report.waits, 0))
            for target in step.targets:
                while same_host(rank, target) and len(wires[rank, target]) == MESSAGES_PER_PAIR:
                    yield False
                in_flight[-1].unread += 1
                wires[rank, target].append(in_flight[-1])
                report.sent.append(target)
            yield True

    runners = [run(rank, *pair) for rank, pair in enumerate(zip(schedules, reports))]
    while runners:
        moves = [next(runner, None) for runner in runners]
        assert any(moved is not False for moved in moves), "deadlock"
        runners = [runner for runner, moved in zip(runners, moves) if moved is not None]
    assert not any(wires.values()), "a message was never received"
    return reports
