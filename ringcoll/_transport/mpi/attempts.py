"""Who has come to make a ring, and which attempts have failed.

There is no private communicator yet, so this news travels through the launcher's name service.
"""

import itertools
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

from ringcoll._errors import RingError, RingTimeoutError
from ringcoll._health.deadlines import Activity
from ringcoll._health.harness import harnesses
from ringcoll._health.notices import Broken, Left
from ringcoll._runtime.clock import awake_seconds
from ringcoll._runtime.lock import Lock
from ringcoll._transport.mpi.name_service import NameService, departure_topic

_MOST_RANKS_BLAMED = 15  # an entry must fit in 200 characters
# Once all have arrived, a rank that leaves has most likely finished ahead of this one.
_STRAGGLER_SECONDS = 1.5


class _Failure(NamedTuple):
    members: int  # a checksum of their ranks in the world, and of the kind of attempt
    reporter: int
    number: int  # of the attempt, as the reporter counts
    news: Broken


_numbers = itertools.count()
_reading = Lock()
_failures: list[_Failure] = []  # the job's numbered list, as far as this process has read it


class Attempt:
    """An Observer for making a ring. Communicators have no name that their ranks share, so an
    attempt is known by each rank's own number for it, which the ranks trade on arrival."""

    has_met = is_deserted = False

    def __init__(
        self,
        names: NameService,
        world_ranks: list[int],
        rank: int,
        label: str,
        resets: bool,
        away: Callable[[], dict[int, Left]],  # ranks that are known not to come
    ) -> None:
        self.ranks, self.number, self.resets = len(world_ranks), next(_numbers), resets
        self._numbers: dict[int, int] = {}  # of the ranks that have arrived
        self._names, self._world_ranks, self._rank, self._label = names, world_ranks, rank, label
        kind = world_ranks, resets, [harness.epoch for harness in harnesses]
        self._members, self._away = zlib.crc32(str(kind).encode()), away
        # Every waiting rank asks the launcher about every other.
        self._look_every = 0.1 + 0.0005 * self.ranks**2
        self._next_look = time.monotonic() + self._look_every
        self._earlier_failures: int | None = None
        self._announced = self._reported = False
        self._deserted_at: float | None = None

    def activity(self) -> Activity:
        return Activity(0, self._label)

    def pair(self, numbers: dict[int, int], may_have_failed: bool) -> None:
        """These ranks have arrived. One that comes again has given up on this attempt."""
        if any(self._numbers.get(rank, number) != number for rank, number in numbers.items()):
            self.raise_if_failed()
        self._numbers |= numbers
        if may_have_failed:
            self.raise_if_failed()

    def meet(self, numbers: dict[int, int]) -> None:
        """All ranks are here."""
        self._numbers, self.has_met = numbers, True

    def check(self, peer: int | None) -> None:
        if not self.has_met and (away := self._away()):
            self.is_deserted = self._reported = True  # the others learn of it in the same way
            raise Broken.by_leaving({r: left.reason for r, left in away.items()}).error(self._label)
        if time.monotonic() < self._next_look:
            return
        reasons = [self._names.look_up(departure_topic(rank)) for rank in self._world_ranks]
        gone = {rank: reason for rank, reason in enumerate(reasons) if reason}
        # Read second: a rank that left because of a failure reported it first.
        self.raise_if_failed()
        if not self._announced:
            self._announced = True
            self._names.publish(self._topic(self._rank), "here")
        if gone and self._deserted_at is None:
            self._deserted_at = awake_seconds() + (_STRAGGLER_SECONDS if self.has_met else 0)
        if self._deserted_at is not None and awake_seconds() >= self._deserted_at:
            causes = [each.news for each in self._own_failures() if each.reporter in gone]
            raise (causes[-1] if causes else Broken.by_leaving(gone)).error(self._label)
        self._next_look = time.monotonic() + self._look_every

    def call_roll(self) -> None:
        """Waiting ranks have announced themselves already."""

    def absent(self, peer: int | None) -> list[int]:
        others = [rank for rank in range(self.ranks) if rank != self._rank]
        if not self._names.available:
            return others if len(others) == 1 else []
        absent = [rank for rank in others if not self._names.look_up(self._topic(rank))]
        self.raise_if_failed()  # a rank that has given up no longer shows as arrived
        return absent

    def raise_if_failed(self) -> None:
        """If another rank has given up on this attempt, and not on an earlier one."""
        self._read_failures()
        failures = self._own_failures()
        if self._earlier_failures is None:
            self._earlier_failures = len(failures)
        for index, (_, reporter, number, news) in enumerate(failures):
            fresh = index >= self._earlier_failures and self._rank not in news.ranks
            if self._numbers[reporter] == number if reporter in self._numbers else fresh:
                self._reported = True
                raise news.error(self._label)

    def end(self, error: BaseException | None) -> None:
        if error and not self._reported and self._names.available:
            self._report(error)
        if self._announced:
            self._announced = False
            self._names.unpublish(self._topic(self._rank), "here")

    def _report(self, error: BaseException) -> None:
        ranks, cause = [self._rank], f"rank {self._rank} was interrupted by {type(error).__name__}"
        if isinstance(error, RingError):  # less this rank's own call and its place
            ranks, cause = error.ranks, str(error)[str(error).find(": rank") + 1 :].strip()
        blamed = "_".join(map(str, ranks[:_MOST_RANKS_BLAMED]))
        timed_out = isinstance(error, RingTimeoutError)
        entry = f"{self._members}.{self._rank}.{self.number}.{timed_out:d}.{blamed}.{cause}"
        for _ in range(self.ranks):  # others may be taking the same place in the list
            self._read_failures()
            if self._names.publish(f"failure-{len(_failures)}", entry):
                return

    def _read_failures(self) -> None:
        with _reading:
            while entry := self._names.look_up(f"failure-{len(_failures)}"):
                members, reporter, number, timed_out, blamed, cause = entry.split(".", 5)
                news = Broken(timed_out == "1", cause, [int(r) for r in blamed.split("_") if r])
                _failures.append(_Failure(int(members), int(reporter), int(number), news))

    def _own_failures(self) -> list[_Failure]:
        return [each for each in _failures if each.members == self._members]

    def _topic(self, rank: int) -> str:
        return f"arrived-{self._members}-{rank}"
