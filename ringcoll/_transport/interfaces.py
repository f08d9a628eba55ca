"""What a ring needs of the world outside its process. The third is `Notices`, in _health/."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

from ringcoll._algorithms.schedule import Schedule
from ringcoll._algorithms.steps import Position
from ringcoll._health.deadlines import Progress, Waiter
from ringcoll._health.monitor import Monitor
from ringcoll._health.notices import Notices
from ringcoll._kernels.work import Work
from ringcoll._settings import Settings

# Buffers, and who sends a segment to each.
Receives = tuple[Sequence[memoryview], Sequence[int]]


class FarChannel(Protocol):
    """Segments to and from any rank, in order. Sends go on after `send` has returned."""

    messages: int
    sent_bytes: int

    def landings(self, schedule: Schedule) -> list[memoryview]:
        """The buffers that it may receive into."""

    def begin(self, schedule: Schedule) -> None: ...

    def receive(self, starting: Receives | None, senders: Sequence[int]) -> None:
        """Start these receives, and then wait for the oldest, which are from these senders."""

    def reserve(self) -> memoryview:
        """A buffer that is free until the next `send`."""

    def send(self, message: memoryview, targets: Sequence[int]) -> None: ...
    def finish_sends(self) -> None: ...
    def progress(self) -> None: ...

    def abandon(self, arrays: object) -> None:
        """The call has failed. Sends that cannot be cancelled keep `arrays` alive."""

    def close(self) -> None: ...


class Opening(Protocol):
    """The start of each call: every rank's digest, note and payload reach every other."""

    calls: int
    sent_bytes: int
    waited_seconds: float
    for_c: tuple[Any, Any, Any]  # what csrc/py_blocks.c needs, to do as `open` does

    @property
    def messages(self) -> int: ...

    def open(self, digest: bytes, note: bytes, work: Work | None, /) -> bool:
        """Whether all digests are equal. If so, `work` is folded from the payloads."""

    def notes(self) -> list[bytes]:
        """Every rank's, from the latest opening."""

    def tags(self) -> list[int]:
        """The same for the digests' second words."""

    def close(self) -> None: ...


class Rendezvous(Protocol):
    """How the ranks of a new ring find each other, and what they then have between them."""

    rank: int
    ranks: int
    members: list[int]  # their numbers in the job
    allows_threads: bool
    may_pretend: bool  # that one machine is several hosts

    def meet(self, settings: Settings, label: str) -> Notices:
        """Wait for all ranks, until the settings' deadline. It comes before the other methods."""

    def share(self, value: object) -> list[Any]:
        """Every rank's `value`."""

    def host_leader(self) -> int:
        """The lowest rank on this rank's host, real or pretended."""

    def fail_together(self, error: Exception) -> NoReturn:
        """Every rank is doing the same, so they can try again."""

    def progress(self, crowded: bool) -> Progress: ...
    def channel(self, waiter: Waiter, buffer_bytes: int) -> FarChannel: ...
    def opening(
        self, monitor: Monitor, me: Position, waiter: Waiter, fold_bytes: int
    ) -> Opening: ...
