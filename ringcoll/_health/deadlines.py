"""The one place that waits: spinning, yielding, sleeping, warnings and deadlines."""

from collections.abc import Callable
from time import monotonic  # by name, so that a test's mock of it stays out
from typing import NamedTuple, Protocol

from ringcoll._caller import call_site
from ringcoll._errors import RingTimeoutError, log, name_ranks
from ringcoll._runtime.clock import awake_seconds
from ringcoll._settings import Settings

# A rank with a core to itself stays awake through the usual skew between training steps.
_ALERT_SECONDS, _ALERT_SECONDS_IF_CROWDED = 0.02, 0.002
# About 10 us of looking, at an MPI request and at shared memory, before the first yield.
_SPINS, _MEMORY_SPINS = 50, 500
# Sleeping adds at most this share to a wait. Waking this seldom costs about 1% of a core, and
# looking for news at every wake would cost three times that.
_SLEEP_SHARE, _LONGEST_SLEEP, _LONGEST_BETWEEN_LOOKS = 1 / 32, 0.005, 0.04


class Pollable(Protocol):
    def Test(self) -> bool: ...


class Progress(Protocol):
    """Keeps the program's own messages moving while a rank waits."""

    crowded: bool  # the machine has more ranks than cores
    probe: tuple[int, int, int, int]  # the same, for C to do

    def pause(self, seconds: float) -> None:
        """Let others run, for at most this long."""


class MpiLabel(str):
    """Of a call that stands in for one of mpi4py's, where a program may rightly wait for hours."""


class Activity(NamedTuple):
    call: int  # its number
    label: str
    transferring: bool = False


class Observer(Protocol):
    """What a waiting rank can find out about the others."""

    ranks: int

    @property
    def activity(self) -> Callable[[], Activity]: ...

    def check(self, peer: int | None) -> None:
        """Raise if the wait, which is for `peer`, can no longer end well."""

    def call_roll(self) -> None:
        """Ask who else is waiting."""

    def absent(self, peer: int | None) -> list[int]:
        """The ranks at fault, going by the answers so far."""


class Waiter:
    def __init__(self, observer: Observer, settings: Settings, progress: Progress) -> None:
        self._observer, self.settings, self.progress = observer, settings, progress
        crowded = progress.crowded
        self.memory_spins = 0 if crowded else _MEMORY_SPINS
        self._spins = range(1 if crowded else _SPINS)
        self._alert_seconds = _ALERT_SECONDS_IF_CROWDED if crowded else _ALERT_SECONDS
        # Long enough for every waiting rank to wake, answer every other, and be heard.
        self._roll_seconds = 0.3 + 0.002 * observer.ranks
        self._roll_called_at: float | None = None
        self._warned_in_call = -1
        self._since = self._awake_since = self._next_look = 0.0

    def wait(self, request: Pollable, peer: int | None) -> float:
        """Returns the seconds that it took, once spinning was over."""
        for _ in self._spins:
            if request.Test():
                return 0.0
        start = monotonic()
        while not request.Test():
            self.idle(start, peer)
        return monotonic() - start

    def idle(self, since: float, peer: int | None) -> None:
        """Yield or sleep, in a wait that has made no progress since that monotonic time."""
        if monotonic() - since < self._alert_seconds:
            self.progress.pause(0)
            return
        now = awake_seconds()
        if since != self._since:
            self._since, self._awake_since = since, now - self._alert_seconds
            self._roll_called_at, self._next_look = None, now
        waited = now - self._awake_since
        if now >= self._next_look:
            self._next_look = now + min(waited * _SLEEP_SHARE, _LONGEST_BETWEEN_LOOKS)
            self._look(now, waited, peer)
        self.progress.pause(min(waited * _SLEEP_SHARE, _LONGEST_SLEEP))

    def _look(self, now: float, waited: float, peer: int | None) -> None:
        """For news of the other ranks, and at the deadlines."""
        observer, (timeout, warn_after, *_) = self._observer, self.settings
        observer.check(peer)
        number, label, _ = observer.activity()
        if isinstance(label, MpiLabel):
            timeout = self.settings.given_timeout
        warns = warn_after < timeout and number != self._warned_in_call
        deadline = warn_after if warns else timeout
        if self._roll_called_at is None:
            if waited >= deadline - self._roll_seconds:
                observer.call_roll()
                self._roll_called_at = now
        elif waited >= deadline and now - self._roll_called_at >= self._roll_seconds:
            self._roll_called_at = None
            absent = observer.absent(peer)
            if not warns:
                raise RingTimeoutError(self._report(absent, "timed out after", timeout), absent)
            self._warned_in_call = number
            log.warning("%s", self._report(absent, "is still waiting after", warn_after))

    def _report(self, absent: list[int], verb: str, seconds: float) -> str:
        _, label, transferring = self._observer.activity()
        who = name_ranks(absent) if absent else "some rank"
        has = "have" if len(absent) > 1 else "has"
        what = "stopped answering in mid-transfer" if transferring else "not arrived"
        if isinstance(label, MpiLabel) and not transferring:
            what += f", or {has} made the call from C or on a communicator that is not wrapped"
        return f"{label} at {call_site()} {verb} {seconds:g} s: {who} {has} {what}"
