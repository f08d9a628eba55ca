"""Runs a call: the opening, in which the ranks agree, and then the walk through the schedule."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ringcoll._algorithms.schedule import Schedule
from ringcoll._extension import as_bytes, native
from ringcoll._health.deadlines import Activity
from ringcoll._health.monitor import Monitor
from ringcoll._kernels.work import Work
from ringcoll._transport.connection import Connection
from ringcoll._transport.interfaces import Opening, Rendezvous
from ringcoll._transport.itinerary import Itineraries
from ringcoll._transport.shared_memory import ShmChannel, open_in_memory

# At least, for the other ranks to hear of a break, and at most.
_RELEASE_SECONDS = 0.1, 0.5


class Traffic(NamedTuple):
    messages: int
    sent_bytes: int
    waited_seconds: float


class Transport:
    """Ranks on one host use shared memory if they can, and all others mpi/channel.py."""

    def __init__(self, rendezvous: Rendezvous, connection: Connection, monitor: Monitor) -> None:
        waiter, limits, self.monitor = connection.waiter, connection.limits, monitor
        self._memory, self.single_host_memory = connection.memory, connection.single_host_memory
        self._far = rendezvous.channel(waiter, limits.buffer_bytes)
        host = connection.topology.neighbours if self._memory else ()
        self._near = self._memory and ShmChannel(self._memory, host, waiter, self._far.progress)
        self._itineraries = Itineraries(self._far, host)
        self._opening: Opening | native.SharedMemory
        self.open: Callable[[bytes, bytes, Work | None], bool]
        if self.single_host_memory:
            self._opening = self.single_host_memory
            self.open = partial(open_in_memory, self.single_host_memory, monitor.rank)
            self.for_c: tuple[Any, Any, Any] = None, None, None
        else:
            self._opening = rendezvous.opening(
                monitor, connection.position, waiter, limits.fold_bytes
            )
            self.open, self.for_c = self._opening.open, self._opening.for_c
        self.notes, self.tags = self._opening.notes, self._opening.tags
        self._transfer: Work | None = None

    def run(self, digest: bytes, note: bytes, work: Work) -> bool:
        """Do the work if every rank has the same digest. If not, nothing has been written."""
        if self.single_host_memory and type(work) is native.Work:
            return self.single_host_memory.run(digest, note, work)  # the same steps, in C
        if work.schedule.folds:
            return self.open(digest, note, work)
        if self.single_host_memory:
            self.single_host_memory.set_running(True)
        if agreed := self.open(digest, note, None):
            self.transfer(work)
        if self.single_host_memory:
            self.single_host_memory.set_running(False)
        return agreed

    def transfer(self, work: Work) -> None:
        """Once the ranks have agreed."""
        self._transfer = work
        self._walk(work.schedule, work)
        self.monitor.check_unbroken()
        self._transfer = None

    def _walk(self, schedule: Schedule, work: Work) -> None:
        """For each segment of each step: receive, reduce or keep, and send."""
        near: Any = self._near
        far, moves = self._far, self._itineraries.of(schedule, work.segments())
        far.begin(schedule)
        for step, segment, starting, received, route in moves:
            far_senders, near_senders, far_targets, near_targets, keeps = route
            if starting or far_senders:
                far.receive(starting, far_senders)
            if near_senders:
                received = near.receive(near_senders, received, schedule)
            message = buffer = None
            # A message leaves straight from the input or the output if it lies there in one piece.
            if (far_targets or near_targets) and not (message := work.contiguous(step, segment)):
                buffer = far.reserve()
                message = buffer[: work.apply(step, segment, received, buffer)]
            elif received:
                work.apply(step, segment, received, None)
            if near_senders:
                near.release(near_senders)
            if message and far_targets:
                far.send(message, far_targets)
            if near_targets:
                near.send(message, near_targets)
            if keeps and not (received or buffer):  # last, so that no peer waits for this copy
                work.apply(step, segment, received, None)
        far.finish_sends()

    def dissent(self, note: bytes, tag: int = 0) -> None:
        """Open a call so that `run` returns False on every other rank."""
        self.open(as_bytes([0, tag]), note, None)  # no call's digest starts with 0

    def traffic(self) -> Traffic:
        parts = {self._opening, self._far, self._memory or self._far}
        sent = sum(part.messages for part in parts), sum(part.sent_bytes for part in parts)
        return Traffic(*sent, self._opening.waited_seconds)

    def release_arrays(self) -> None:
        """After a call has broken the ring. MPI cannot cancel a send, so the ranks spend a moment
        receiving each other's. Any that outlasts it keeps the arrays until the ring is freed."""
        if self._transfer is None:
            return
        self._far.abandon(self._transfer)
        self._transfer, start = None, time.monotonic()
        least, most = _RELEASE_SECONDS if not self.single_host_memory else (0, 0)
        if (broken := self.monitor.life.broken) and broken.timed_out:
            most = least  # a silent rank receives nothing
        while (spent := time.monotonic() - start) < most:
            if self.monitor.listen() and spent > least:
                break
            time.sleep(0.001)

    def close(self) -> None:
        self._far.abandon(self._transfer)
        self._far.close()
        self._itineraries.close()
        for part in {self._opening, self._memory or self._opening}:
            part.close()
        self._transfer = None

    def activity(self, label: str) -> Activity:
        in_c = bool(self.single_host_memory and self.single_host_memory.transferring)
        return Activity(self._opening.calls, label, in_c or self._transfer is not None)
