"""What a ring needs of the world outside its process. One more, `Notices`, is in _health/."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, Self

from ringcoll._algorithms.schedule import Schedule
from ringcoll._algorithms.steps import Position
from ringcoll._arrays.elements import Array
from ringcoll._health.deadlines import Pollable, Progress, Waiter
from ringcoll._health.monitor import Monitor
from ringcoll._health.notices import Left, Notices
from ringcoll._kernels.work import Work
from ringcoll._settings import Settings

# Buffers, and who sends a segment to each.
Receives = tuple[Sequence[memoryview], Sequence[int]]
# Gives the ranks that are known not to come.
Away = Callable[[], dict[int, Left]]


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


class Envelope(NamedTuple):
    sender: int
    tag: int
    contents: str
    fetch: Callable[[], tuple[Array, list[Pollable]]]  # the body, and the requests that fill it


class Carrier(Protocol):
    """Tagged messages between two ranks, outside the collectives. No method waits."""

    allows_threads: bool
    on_stop: list[Callable[[], None]]  # called once the ring takes no more messages

    @property
    def failure(self) -> type[Exception]:
        """What its requests may raise."""

    def send(self, data: Array, contents: str, target: int, tag: int) -> Iterable[Pollable]:
        """It copies `data`. The message may not start until its requests have been listed."""

    def arrival(self) -> Envelope | None: ...

    def finish_later(self, requests: Iterable[Any]) -> None:
        """For requests that nothing waits for any more."""


class Rendezvous(Protocol):
    """How the ranks of a new ring find each other, and what they then have between them.

    Make the ring inside a `with` block, so that the others hear of an error at any point.
    """

    rank: int
    ranks: int
    members: list[int]  # their numbers in the job
    allows_threads: bool
    may_pretend: bool  # that one machine is several hosts
    has_mpi: bool  # without which a ring needs shared memory

    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None: ...

    def meet(self, settings: Settings, label: str) -> Notices:
        """Wait for all ranks, until the settings' deadline. It comes before the other methods."""

    def share(self, value: object) -> list[Any]:
        """Every rank's `value`."""

    def host_leader(self) -> int:
        """The lowest rank on this rank's host, real or pretended."""

    def fail_together(self, error: Exception) -> NoReturn:
        """Every rank is doing the same, so they can try again."""

    def for_reset(self, away: Away) -> "Rendezvous":
        """The same ranks' next, whatever has become of this one's ring."""

    def carrier(self) -> Carrier: ...
    def progress(self, crowded: bool) -> Progress: ...
    def channel(self, waiter: Waiter, buffer_bytes: int) -> FarChannel: ...
    def opening(
        self, monitor: Monitor, me: Position, waiter: Waiter, fold_bytes: int
    ) -> Opening: ...
