"""What ranks tell each other when something is slow or over."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

from ringcoll._caller import call_site
from ringcoll._errors import PeerError, RingError, RingTimeoutError, name_ranks


class Roll(NamedTuple):
    """Who else is waiting?"""

    number: int


class Waiting(NamedTuple):
    """The answer to a roll call."""

    roll: int
    call: int
    transferring: bool
    peer: int | None


class Left(NamedTuple):
    calls: int | None  # how many it completed, unless it died
    reason: str


class Broken(NamedTuple):
    timed_out: bool
    reason: str
    ranks: list[int]
    call: int = 0  # the sender was in this call, and had done its part in the earlier ones

    @classmethod
    def by_leaving(cls, reasons: Mapping[int, str]) -> "Broken":
        ranks = sorted(reasons)
        return cls(False, "; ".join(f"rank {rank} {reasons[rank]}" for rank in ranks[:3]), ranks)

    def error(self, label: str) -> RingError:
        where = f"{label} at {call_site()}"
        if self.timed_out:
            who = name_ranks(self.ranks) if self.ranks else "some rank"
            message = f"{where} timed out waiting for {who} ({self.reason})"
            return RingTimeoutError(message, self.ranks)
        return PeerError(f"{where} cannot finish: {self.reason}", self.ranks)


Notice = Roll | Waiting | Left | Broken


class Notices(Protocol):
    """Carries them. No method waits for another rank, or fails because one is dead."""

    rank: int
    ranks: int

    def tell(self, ranks: Iterable[int], notice: Notice) -> None: ...
    def has_arrivals(self) -> bool: ...

    def arrivals(self) -> Iterator[tuple[int, Notice]]:
        """Each with its sender."""

    def stop_messages(self) -> None:
        """The ring takes no more calls, and so no more messages outside them."""

    def settle(self, is_broken: bool, is_deserted: bool) -> bool:
        """Drop the data that nobody will read. True if this rank has nothing left in flight."""

    def close(self) -> None:
        """All ranks have left, and it has settled."""
