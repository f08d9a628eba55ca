"""Some of the world's ranks wait for each other, with no communicator of their own yet.

They meet in the launcher's name service. The first to decide publishes the verdict for all, so no
rank goes on to wait in MPI for one that has just given up.
"""

import time
import zlib
from collections import Counter

from ringcoll._errors import RingTimeoutError, name_ranks, summarize
from ringcoll._health.deadlines import Activity, Waiter
from ringcoll._health.notices import Broken
from ringcoll._settings import Settings
from ringcoll._transport.mpi import departures
from ringcoll._transport.mpi.library import load_mpi, world_of
from ringcoll._transport.mpi.name_service import NameService, departure_topic
from ringcoll._transport.mpi.progress import MpiProgress

_ALL_CAME, _TIMED_OUT = "all came", "timed out"
_LOOK_SECONDS = 0.002  # for each member: a look asks the launcher about all that are missing
_meetings: Counter[int] = Counter()  # by a checksum of the members


def meet_members(members: list[int], settings: Settings, label: str) -> None:
    names = NameService(load_mpi())
    if not names.available:
        return
    _meetings[checksum := zlib.crc32(str(members).encode())] += 1
    meeting = _Meeting(names, members, f"meeting-{checksum}-{_meetings[checksum]}", label)
    try:
        Waiter(meeting, settings, MpiProgress(crowded=True)).wait(meeting, None)
    except RingTimeoutError:
        if meeting.decide(_TIMED_OUT) != _ALL_CAME:
            departures.timed_out.add(meeting)
            raise
    except BaseException as error:
        meeting.decide(f"rank {meeting.rank} was interrupted by {summarize(error)}")
        raise


class _Meeting:
    """To a Waiter it is both the request and the observer. Ranks are the world's."""

    def __init__(self, names: NameService, members: list[int], topic: str, label: str) -> None:
        self._names, self._topic, self._label = names, topic, label
        self.rank, self.ranks = world_of(load_mpi()).Get_rank(), len(members)
        self._missing, self._next_look = members, 0.0

    def decide(self, verdict: str) -> str | None:
        """Returns the verdict that holds."""
        self._names.publish(self._topic, verdict)
        return self._names.look_up(self._topic)

    def Test(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        if self.rank in self._missing:
            self._names.publish(f"{self._topic}-{self.rank}", "here")
        self._missing = [r for r in self._missing if not self._names.look_up(f"{self._topic}-{r}")]
        verdict = self._names.look_up(self._topic) if self._missing else self.decide(_ALL_CAME)
        self._next_look = time.monotonic() + _LOOK_SECONDS * self.ranks
        if verdict == _TIMED_OUT:
            blamed = self._missing or [self.rank]
            raise Broken(True, f"another rank gave up on {name_ranks(blamed)}", blamed).error(
                self._label
            )
        if verdict and verdict != _ALL_CAME:
            raise Broken(False, verdict, self._missing).error(self._label)
        return bool(verdict)

    def activity(self) -> Activity:
        return Activity(0, self._label)

    def check(self, peer: int | None) -> None:
        reasons = {rank: self._names.look_up(departure_topic(rank)) for rank in self._missing}
        if gone := {rank: reason for rank, reason in reasons.items() if reason}:
            raise Broken.by_leaving(gone).error(self._label)

    def call_roll(self) -> None:
        """Waiting ranks have announced themselves already."""

    def absent(self, peer: int | None) -> list[int]:
        return self._missing
