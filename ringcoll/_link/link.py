"""Runs jobs: the opening, then the walk through the schedule."""

from ringcoll._errors import RingError
from ringcoll._kernels import Work
from ringcoll._link import leaving
from ringcoll._link.job import DISSENT, Job
from ringcoll._link.meeting import Meeting
from ringcoll._link.mpi_channel import MpiChannel
from ringcoll._link.mpi_opening import MpiOpening
from ringcoll._link.topology import survey_hosts
from ringcoll._link.waiting import Waiter
from ringcoll._link.watch import Watch
from ringcoll._schedule import KEEP, NOBODY, Schedule
from ringcoll._settings import Settings

# Smaller segments pay more in per-message overhead; larger ones fall out of the cache.
_DEFAULT_SEGMENT_BYTES = 1 << 20
# One element of the largest dtype; and a size at which the buffers stay well within 64 MiB.
_LEAST_SEGMENT_BYTES, _MOST_SEGMENT_BYTES = 32, 4 << 20


class Link:
    def __init__(self, meeting: Meeting, settings: Settings) -> None:
        if settings.link == "shm":
            raise RingError("RINGCOLL_LINK=shm: there is no shared-memory link yet")
        self.name = "mpi"
        self.topology = topology = survey_hosts(meeting)
        self.watch = Watch(meeting.comm, self._activity)
        waiter = Waiter(self.watch, settings, topology.crowded)
        asked = settings.segment_bytes or _DEFAULT_SEGMENT_BYTES
        self.segment_bytes = min(max(asked, _LEAST_SEGMENT_BYTES), _MOST_SEGMENT_BYTES)
        self._opening = MpiOpening(meeting.comm, waiter)
        self._channel = MpiChannel(meeting.comm, waiter, self.segment_bytes)
        self.ride_bytes = min(self._opening.ride_bytes, self.segment_bytes)
        self._label = ""
        self._transfer: Work | None = None

    def run(self, job: Job, work: Work) -> bool:
        """Run the job if every rank has the same digest. If not, nothing has been written."""
        digest, schedule, self._label = job
        if schedule.folds:
            return self._opening.open(digest, schedule.payload_bytes, work)
        if not self._opening.open(digest, 0, None):
            return False
        self._transfer = work
        self._walk(schedule, work)
        self.watch.check_unbroken()
        self._transfer = None
        return True

    def dissent(self, label: str) -> None:
        """Open a call so that `run` returns False on every other rank."""
        self._label = label
        self._opening.open(DISSENT, 0, None)

    @property
    def transferring(self) -> bool:
        return self._transfer is not None

    def traffic(self) -> tuple[int, int]:
        """Messages and bytes sent."""
        parts = (self._opening, self._channel)
        return sum(part.messages for part in parts), sum(part.sent_bytes for part in parts)

    def abandon(self, error: BaseException) -> None:
        if not self.watch.refusal:
            leaving.keep_forever(self)  # MPI may still use the buffers, and read the work's arrays
            self.watch.abandon(error)

    def close(self, reason: str, in_use: bool = False) -> None:
        """`in_use` means that another thread is inside a call, and still needs the requests."""
        if leaving.open_rings.pop(self.watch, None):
            if not in_use:
                self._opening.close()
                self._channel.close()
            self.watch.leave(reason)
            leaving.closed_rings.append(self.watch)
            leaving.free_closed_rings()

    def _activity(self) -> tuple[int, str, bool]:
        return self._opening.count, self._label, self.transferring

    def _walk(self, schedule: Schedule, work: Work) -> None:
        channel = self._channel
        channel.expect(stage.source for _, stage, _ in schedule.moves() if stage.source != NOBODY)
        for index, (_, source, target, flags), segment in schedule.moves():
            received = None if source == NOBODY else channel.receive(source)
            # What lies in one piece in the input or the output is sent from there.
            in_callers_memory = target != NOBODY and (source == NOBODY or flags & KEEP)
            memory = work.unpacked(index, segment) if in_callers_memory else None
            if target == NOBODY:
                work.apply(index, segment, received, None)
            elif memory is None:
                outgoing = channel.reserve()
                channel.send(target, outgoing, work.apply(index, segment, received, outgoing))
            else:
                if flags & KEEP:
                    work.apply(index, segment, received, None)
                channel.send_unpacked(target, memory)
            if received is not None:
                channel.release()
        channel.flush()
