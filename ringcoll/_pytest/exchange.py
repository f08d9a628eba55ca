"""The ranks trade statuses after each phase of a test. It is the rings' Harness too."""

import math
from _thread import start_new_thread
from collections import Counter, defaultdict
from collections.abc import Callable
from time import sleep  # by name, so that a test's mock of it stays out
from typing import Any, NamedTuple

import pytest

from ringcoll._health.deadlines import Activity, Waiter
from ringcoll._health.notices import Left
from ringcoll._pytest.rings import Standing, open_communicators, standings
from ringcoll._pytest.stacks import Place, main_place
from ringcoll._runtime.clock import awake_seconds
from ringcoll._runtime.lock import Lock
from ringcoll._settings import Settings
from ringcoll._transport.mpi.library import allows_threads
from ringcoll._transport.mpi.mailbox import Mailbox
from ringcoll._transport.mpi.progress import MpiProgress

# A rank that has passed may have a thread that is about to make the call that another waits in.
_PASSED_SECONDS = 2.0
# For a failed rank's pending calls to finish. Horovod's never would, if the names differ.
_PENDING_SECONDS = 0.5
_ANSWER_SECONDS, _SILENT_SECONDS = 0.2, 2.0


class Status(NamedTuple):
    reason: str  # follows "rank 3"
    in_trouble: bool
    rings: dict[str, Standing]
    details: Any = None
    is_last: bool = False  # it will run no more tests


class _Condition(NamedTuple):
    Test: Callable[[], bool]


class Exchange:
    """Ranks are the world's. A thread answers for the rank while it runs a test."""

    ends_test: type[BaseException] = pytest.fail.Exception  # as pytest-timeout raises

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox, self.rank, self.ranks = mailbox, mailbox.rank, mailbox.ranks
        self._lock, self.is_open = Lock(), True
        self._others = [rank for rank in range(self.ranks) if rank != self.rank]
        self._round = self.epoch = 0
        # By round and rank, each with the time that it came. A rank may be one round ahead.
        self._statuses: dict[int, dict[int, tuple[Status, float]]] = defaultdict(dict)
        self._held: dict[int, tuple[Status, float]] = {}
        self._latest: dict[int, tuple[Status, float]] = {}  # of the round before
        # By round and rank: its standings and their time, if its calls went on after its status.
        self._updates: dict[tuple[int, int], tuple[dict[str, Standing], float]] = {}
        self._sent: dict[str, Standing] = {}
        # By epoch and members: each rank's arrivals, less the rings that came of them.
        self._arrivals: dict[tuple[int, tuple[int, ...]], Counter[int]] = defaultdict(Counter)
        self._places: dict[int, tuple[Place, float, float]] = {}  # when first and last heard
        self.interrupt: BaseException | None = None  # of the latest trade
        self._waiter = Waiter(self, Settings(math.inf, math.inf), MpiProgress(crowded=True))
        self.while_waiting: Callable[[], None] = lambda: None
        if allows_threads():
            start_new_thread(self._keep_answering, ())

    @property
    def arrived(self) -> dict[int, tuple[Status, float]]:
        with self._lock:
            return self._statuses[self._round].copy()

    def trade(self, own: Status) -> list[Status]:
        """Every rank's. A signal handler's exception cannot end it, and goes to `interrupt`."""
        statuses, self.interrupt = self._statuses[self._round], None
        statuses[self.rank], self._sent = (own, awake_seconds()), own.rings
        self.mailbox.send(self._others, ("status", self._round, tuple(own)))
        while True:
            try:
                self._waiter.wait(self, None)
                break
            except BaseException as error:
                if isinstance(error, Exception):
                    raise
                self.interrupt = error
        with self._lock:
            self._latest = self._statuses.pop(self._round)
            self._updates = {key: v for key, v in self._updates.items() if key[0] > self._round}
            self._round, self._held, self._places = self._round + 1, {}, {}
        return [statuses[rank][0] for rank in range(self.ranks)]

    def hold(self) -> None:
        """Until the next trade, the other ranks still count as ended."""
        self._held = self._latest

    def next_epoch(self) -> None:
        """All ranks call it after the same trade."""
        with self._lock:
            for key in [key for key in self._arrivals if key[0] <= self.epoch]:
                del self._arrivals[key]
            self.epoch += 1

    def ask_places(self, ranks: list[int]) -> None:
        self.mailbox.send(ranks, ("where", self._round, None))

    def places(self) -> dict[int, tuple[Place, float]]:
        """Of the ranks that still answer, each with the seconds for which it has been there."""
        with self._lock:
            heard = awake_seconds() - _SILENT_SECONDS
            return {
                r: (at, last - first)
                for r, (at, first, last) in self._places.items()
                if last > heard
            }

    def close(self) -> None:
        with self._lock:
            self.is_open = False

    def ended(self, members: list[int], ring: str) -> dict[int, Left]:
        self.listen()
        statuses, now, ended = self._held | self.arrived, awake_seconds(), {}
        is_over = any(status.in_trouble for status, _ in statuses.values())
        for place, rank in enumerate(members):
            if rank != self.rank and rank in statuses:
                status, since = statuses[rank]
                rings, since = self._updates.get((self._round, rank), (status.rings, since))
                _, calls, _ = rings.get(ring, (0, 0, False))
                if calls is not None and (is_over or now - since > _PASSED_SECONDS):
                    ended[place] = Left(calls, status.reason)
        return ended

    def arrive(self, members: list[int]) -> _Condition:
        others = [rank for rank in self._others if rank in members]
        self.mailbox.send(others, ("arrived", self.epoch, tuple(members)))

        def have_all_come() -> bool:
            self.listen()
            with self._lock:
                arrivals = self._arrivals[self.epoch, tuple(members)]
                return all(arrivals[rank] > 0 for rank in others)

        return _Condition(have_all_come)

    def count_ring(self, members: list[int]) -> None:
        with self._lock:
            self._arrivals[self.epoch, tuple(members)].subtract(members)

    def listen(self) -> bool:
        """True if nothing is left to send."""
        with self._lock:
            return not self.is_open or self.mailbox.receive(self._take)

    def _take(self, sender: int, message: tuple[str, int, Any]) -> None:
        kind, when, value = message
        if kind == "arrived":
            self._arrivals[when, value][sender] += 1
        elif when < self._round:
            pass
        elif kind == "status":
            self._statuses[when][sender] = Status(*value), awake_seconds()
        elif kind == "update":
            self._updates[when, sender] = value, awake_seconds()
        elif kind == "where":
            self.mailbox.send([sender], ("here", when, main_place()))
        else:
            now = awake_seconds()
            place, since, _ = self._places.get(sender, (value, now, now))
            self._places[sender] = value, since if place == value else now, now

    def _keep_answering(self) -> None:
        while self.is_open:
            sleep(_ANSWER_SECONDS)
            self.listen()

    # To the Waiter, it is the request and the observer.

    def Test(self) -> bool:
        return self.listen() and len(self._statuses[self._round]) == self.ranks

    def activity(self) -> Activity:
        return Activity(0, "pytest")

    def check(self, peer: int | None) -> None:
        own, since = self.arrived[self.rank]
        if own.in_trouble and awake_seconds() - since > _PENDING_SECONDS:
            for ring in open_communicators():
                if ring.is_busy:
                    ring.break_because(own.reason)
        if (rings := standings()) != self._sent:
            self._sent = rings
            self.mailbox.send(self.absent(None), ("update", self._round, rings))
        self.while_waiting()

    def call_roll(self) -> None:
        """It has no deadline."""

    def absent(self, peer: int | None) -> list[int]:
        arrived = self.arrived
        return [rank for rank in self._others if rank not in arrived]
