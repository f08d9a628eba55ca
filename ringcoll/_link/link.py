"""Runs jobs: the opening, then the walk through the schedule."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ringcoll._errors import RingError
from ringcoll._kernels import Work
from ringcoll._kernels.extension import native
from ringcoll._link import leaving
from ringcoll._link.job import DISSENT, Job
from ringcoll._link.meeting import Meeting
from ringcoll._link.mpi_channel import MpiChannel
from ringcoll._link.mpi_opening import MpiOpening
from ringcoll._link.shm import ShmChannel, ShmOpening
from ringcoll._link.shm_setup import share_memory
from ringcoll._link.sizes import sizes_for
from ringcoll._link.topology import survey_hosts
from ringcoll._link.waiting import Waiter
from ringcoll._link.watch import Watch
from ringcoll._schedule import KEEP, NOBODY, Schedule
from ringcoll._settings import Settings

if TYPE_CHECKING:
    from ringcoll._native import SharedMemory


class Link:
    """Neighbours on one host use shared memory if they can, and all others use MPI."""

    def __init__(self, meeting: Meeting, settings: Settings) -> None:
        self.topology = survey_hosts(meeting)
        self.watch = Watch(meeting.comm, self._activity)
        self.waiter = waiter = Waiter(self.watch, settings, self.topology.crowded)
        self.why_no_shm: RingError | None = None
        self._memory = memory = self._choose(meeting, settings, waiter)
        one_host = self.topology.hosts == 1
        self.name = "mpi" if not memory else "shm" if one_host else "shm+mpi"
        # Set if C can run a whole job.
        self.shortcut = memory if one_host else None
        sizes = sizes_for(meeting.ranks, settings.segment_bytes, bool(self.shortcut))
        self.ride_bytes, self.segment_bytes = sizes

        self._mpi_opening = MpiOpening(meeting.comm, waiter, self.ride_bytes)
        self._opening: MpiOpening | ShmOpening = self._mpi_opening
        self._mpi = MpiChannel(meeting.comm, waiter, self.segment_bytes)
        self._nearby: dict[int, ShmChannel] = {}
        if memory:
            local_ranks = self.topology.local_ranks
            channel = ShmChannel(memory, local_ranks, waiter, self._mpi.progress)
            self._nearby = dict.fromkeys(local_ranks, channel)
        if self.shortcut:
            self._opening = ShmOpening(self.shortcut, meeting.rank, native.share_bytes(*sizes))
        self._transfer: Work | None = None

    def run(self, job: Job, work: Work) -> bool:
        """Run the job if every rank has the same digest. If not, nothing has been written."""
        if self.shortcut and type(work) is native.Work:
            return self.shortcut.run(job, work)
        digest, schedule, label = job
        if schedule.folds:
            return self._opening.open(digest, label, schedule.payload_bytes, work)
        if not self._opening.open(digest, label, 0, None):
            return False
        self._transfer = work
        self._walk(schedule, work)
        self.watch.check_unbroken()
        self._transfer = None
        return True

    def dissent(self, label: str) -> None:
        """Open a call so that `run` returns False on every other rank."""
        self._opening.open(DISSENT, label, 0, None)

    @property
    def transferring(self) -> bool:
        return self._activity()[2]

    def traffic(self) -> tuple[int, int]:
        """Messages and bytes sent."""
        counts = [part.traffic() for part in (self._mpi_opening, self._mpi, self._memory) if part]
        return sum(count[0] for count in counts), sum(count[1] for count in counts)

    def abandon(self, error: BaseException) -> None:
        if not self.watch.broken:
            leaving.keep_forever(self)  # MPI may still use the buffers, and read the work's arrays
        self.watch.abandon(error)

    def close(self, reason: str, in_use: bool = False) -> None:
        """`in_use` means that another thread is inside a call, and still needs the buffers."""
        leaving.backlogs.pop(self.watch, None)
        if leaving.open_rings.pop(self.watch, None):
            if not in_use:
                self._mpi_opening.close()
                self._mpi.close()
            if self._memory and not in_use:
                self._memory.unmap()
            self.watch.leave(reason)
            leaving.closed_rings.append(self.watch)
            leaving.free_closed_rings()

    def _choose(self, meeting: Meeting, settings: Settings, waiter: Waiter) -> SharedMemory | None:
        if settings.link == "mpi":
            return None
        local_ranks, hosts = self.topology.local_ranks, self.topology.hosts
        sizes = sizes_for(meeting.ranks, settings.segment_bytes, hosts == 1)

        def attach(file: int) -> SharedMemory:
            layout = (local_ranks.index(meeting.rank), len(local_ranks), *sizes)
            spins, alert_seconds = waiter.memory_spins, waiter.alert_seconds
            return native.SharedMemory(file, *layout, spins, alert_seconds, waiter.idle)

        memory: SharedMemory | RingError = RingError("no two ranks are on one host")
        if hosts == 1 or hosts < meeting.ranks:
            memory = share_memory(meeting, local_ranks, sizes, attach)
        if not isinstance(memory, RingError):
            return memory
        if settings.link == "shm":
            meeting.comm.Free()
            raise RingError(f"link (RINGCOLL_LINK) is shm, but {memory}", memory.ranks)
        self.why_no_shm = memory
        return None

    def _activity(self) -> tuple[int, str, bool]:
        number, label, transferring = self._opening.activity()
        return number, label, transferring or self._transfer is not None

    def _walk(self, schedule: Schedule, work: Work) -> None:
        mpi, nearby = self._mpi, self._nearby
        sources = (stage.source for _, stage, _ in schedule.moves())
        mpi.expect(source for source in sources if source != NOBODY and source not in nearby)
        for index, (_, source, target, flags), segment in schedule.moves():
            inbound, outbound = nearby.get(source) or mpi, nearby.get(target) or mpi
            received = None if source == NOBODY else inbound.receive(source)
            # MPI can send straight from the input or the output, if it lies there in one piece.
            direct = target != NOBODY and outbound is mpi and (source == NOBODY or flags & KEEP)
            memory = work.unpacked(index, segment) if direct else None
            if target == NOBODY:
                work.apply(index, segment, received, None)
            elif memory is None:
                outgoing = outbound.reserve()
                outbound.send(target, outgoing, work.apply(index, segment, received, outgoing))
            else:
                if flags & KEEP:
                    work.apply(index, segment, received, None)
                mpi.send_unpacked(target, memory)
            if received is not None:
                inbound.release(source)
        mpi.flush()
