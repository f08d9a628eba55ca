"""ringcoll's exceptions and log."""

import logging
from collections.abc import Iterable
from itertools import groupby

log = logging.getLogger("ringcoll")

CALL_RESET = "To go on, call ringcoll.reset(comm) on all of its ranks"
RESETTING = "called reset"  # follows "rank 3"


class RingError(RuntimeError):
    """A collective failed for a reason other than this rank's arguments.

    `ranks` lists the ranks at fault, in the communicator's numbering.
    """

    __module__ = "ringcoll"

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(RingError):
    """The ranks made different calls. `ranks` are those outside the largest group that agrees."""

    __module__ = "ringcoll"


class LengthsError(MismatchError, ValueError):
    """Another rank's chunk has not the length that a front end was told to expect."""


class PeerError(RingError):
    """Another rank passed bad arguments, failed or left."""

    __module__ = "ringcoll"


class RingTimeoutError(RingError):
    """Some ranks did not arrive, or stopped answering, within the timeout."""

    __module__ = "ringcoll"


def mark_in_step(error: BaseException) -> None:
    """The other ranks have been told of it, so no call of theirs will pair with the wrong one."""
    vars(error)["_in_step"] = True


def is_in_step(error: BaseException) -> bool:
    return "_in_step" in vars(error)


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 3', or 'ranks 0, 1, 4-9'."""
    ordered = sorted(ranks)
    words: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        words += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else map(str, run)
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(words)


def summarize(error: BaseException) -> str:
    """'ValueError: its message', or 'KeyboardInterrupt'."""
    return ": ".join(filter(None, (type(error).__name__, str(error))))
