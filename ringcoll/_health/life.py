"""A ring's life. Only its Communicator changes the state.

OPEN ──▶ BROKEN ──▶ CLOSING ──▶ CLOSED      A forked child finds it INHERITED.
  └───────────────────▲
"""

from enum import Enum, auto
from typing import Protocol

from ringcoll._errors import RingError
from ringcoll._health.notices import Broken


class RingState(Enum):
    OPEN = auto()
    BROKEN = auto()  # a call was cut short, so later ones could pair wrongly
    CLOSING = auto()  # it may have to wait for a call in another thread
    CLOSED = auto()
    INHERITED = auto()


OPEN, BROKEN, CLOSING, CLOSED, INHERITED = RingState
# A close that was interrupted may start again.
_COMES_AFTER = {
    BROKEN: (OPEN,),
    CLOSING: (OPEN, BROKEN, CLOSING),
    CLOSED: (CLOSING,),
    INHERITED: (OPEN, BROKEN, CLOSING),
}


class Life:
    state = OPEN
    broken: Broken | None = None

    def __init__(self) -> None:
        self.refusals: list[str] = []  # why it takes no calls. The way in looks at the length.

    def move(self, state: RingState, refusal: str) -> bool:
        """False if the ring cannot get there from where it is."""
        before = _COMES_AFTER[state]
        # From here on there is no call, at which a thread or a signal handler could come between.
        if self.state not in before:
            return False
        self.state = state
        if state is INHERITED or not self.refusals:
            self.refusals[:] = [refusal]
        return True

    def error(self) -> RingError:
        return RingError(self.refusals[0], self.broken.ranks if self.broken else ())

    def check_open(self) -> None:
        if self.refusals:
            raise self.error()


class Owner(Protocol):
    """What the end of the process, or a fork, needs of a ring."""

    size: int

    def drain(self) -> None: ...
    def stop(self, reason: str) -> None: ...
    def inherit(self) -> None: ...


open_rings: dict[Life, Owner] = {}
