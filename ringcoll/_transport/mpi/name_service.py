"""News that must travel before a ring has a communicator of its own.

Messages on the user's communicator could land in the user's receives. The launcher's name service
is outside all communicators.
"""

from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any
from urllib.parse import quote, unquote

from ringcoll._runtime.launcher import world_name
from ringcoll._transport.mpi.library import world_of

_LONGEST_TEXT = 200  # MPI_MAX_PORT_NAME is 256 in MPICH


class NameService:
    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        self.available = (
            world_of(mpi).Get_size() > 1
            and world_name() is not None
            # Looking up a name that is not there is an error, which must not be fatal.
            and all(_returns_errors(mpi, comm) for comm in (world_of(mpi), mpi.COMM_SELF))
        )
        self._prefix = _prefix(mpi) if self.available else ""

    def publish(self, topic: str, text: str) -> bool:
        """False if the topic is taken."""
        with suppress(self._mpi.Exception):
            if self.available:
                self._mpi.Publish_name(self._prefix + topic, _encode(text))
                return True
        return False

    def unpublish(self, topic: str, text: str) -> None:
        self._try(self._mpi.Unpublish_name, topic, _encode(text))

    def look_up(self, topic: str) -> str | None:
        found = self._try(self._mpi.Lookup_name, topic)
        return unquote(found) if found else None

    def _try(self, action: Any, topic: str, *values: str) -> Any:
        with suppress(self._mpi.Exception):
            return action(self._prefix + topic, *values) if self.available else None
        return None


@cache
def _prefix(mpi: Any) -> str:
    """One name service serves all of a job's worlds. Open MPI also lets a rank run several
    programs in turn, which are counted by this rank's earlier departures."""
    for program in count():
        prefix = f"ringcoll-{world_name()}-{program}-"
        try:
            mpi.Lookup_name(prefix + departure_topic(world_of(mpi).Get_rank()))
        except mpi.Exception:
            break
    return prefix


def departure_topic(world_rank: int) -> str:
    return f"left-{world_rank}"


def _encode(text: str) -> str:
    return quote(text, safe="", errors="replace")[:_LONGEST_TEXT]


def _returns_errors(mpi: Any, comm: Any) -> bool:
    handler = comm.Get_errhandler()
    returns = bool(handler == mpi.ERRORS_RETURN)
    handler.Free()
    return returns
