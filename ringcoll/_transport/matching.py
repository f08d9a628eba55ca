"""Matches messages with receives, by sender and tag, at a cost that does not grow with either.

Every wait on every ring does the matching, or a sender could be left waiting.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from ringcoll._arrays.elements import Array
from ringcoll._health.deadlines import Pollable
from ringcoll._runtime.lock import Lock
from ringcoll._transport.interfaces import Carrier, Envelope

# Held while a message is matched or tested. A ring that stops passes through it, in `Matcher.stop`,
# so from then on no thread is inside MPI for the sake of that ring's messages.
lock = Lock()
_expecting: set[Matcher] = set()


class _Arrival(NamedTuple):
    number: int
    envelope: Envelope


class Receive:
    """Looks like an MPI request. A `source` of None stands for any rank, until one has sent."""

    number = 0
    contents = ""
    body: Array
    requests: list[Pollable] | None = None

    def __init__(self, source: int | None, tag: int, on_match: Callable[[], object]) -> None:
        self.source, self.tag, self.on_match = source, tag, on_match

    def Test(self) -> bool:
        return self.requests is not None and all(request.Test() for request in self.requests)

    def start(self, envelope: Envelope) -> None:
        self.source, _, self.contents, fetch = envelope
        self.body, self.requests = fetch()
        self.on_match()


class Matcher:
    """Use it with the lock."""

    def __init__(self, carrier: Carrier) -> None:
        self._carrier, self._numbers = carrier, count()
        # Each by tag and then by rank, oldest first. No queue is empty.
        self._receives: dict[int, dict[int | None, deque[Receive]]] = {}
        self._arrivals: dict[int, dict[int | None, deque[_Arrival]]] = {}

    def post(self, receive: Receive) -> None:
        receive.number, tag = next(self._numbers), receive.tag
        senders = self._arrivals.get(tag, {}) if receive.source is None else [receive.source]
        if arrival := _take_oldest(self._arrivals, tag, senders):
            receive.start(arrival.envelope)
        else:
            self._receives.setdefault(tag, {}).setdefault(receive.source, deque()).append(receive)
            _expecting.add(self)

    def match(self) -> None:
        while self._receives and (envelope := self._carrier.arrival()):
            sender, tag, *_ = envelope
            if receive := _take_oldest(self._receives, tag, (sender, None)):
                receive.start(envelope)
            else:
                arrival = _Arrival(next(self._numbers), envelope)
                self._arrivals.setdefault(tag, {}).setdefault(sender, deque()).append(arrival)
        if not self._receives:
            _expecting.discard(self)

    def stop(self) -> None:
        _expecting.discard(self)
        self._receives.clear()
        self._arrivals.clear()


def _take_oldest(table: dict[int, dict[int | None, Any]], tag: int, ranks: Any) -> Any:
    queues = table.get(tag, {})
    if not (present := [rank for rank in ranks if rank in queues]):
        return None
    rank = min(present, key=lambda rank: queues[rank][0].number)
    oldest = queues[rank].popleft()
    if not queues[rank]:
        del queues[rank]
    if not queues:
        del table[tag]
    return oldest


def match_receives() -> None:
    if _expecting:
        with lock:
            for matcher in list(_expecting):
                matcher.match()


def _disown() -> None:
    """A forked child may make rings of its own, and must not take the parent's messages."""
    global lock
    lock = Lock()
    _expecting.clear()


os.register_at_fork(after_in_child=_disown)
