"""Segments over mpi4py's point-to-point calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import repeat
from typing import TYPE_CHECKING

from ringcoll._algorithms.choose import LINE_BYTES
from ringcoll._algorithms.schedule import WINDOW, Schedule, messages_in_flight
from ringcoll._health.deadlines import Waiter
from ringcoll._transport.buffers import aligned_buffer
from ringcoll._transport.interfaces import Receives
from ringcoll._transport.mpi.library import MessageTag
from ringcoll._transport.mpi.notices import MpiNotices

if TYPE_CHECKING:
    from mpi4py import MPI

_TAGS = repeat(MessageTag.SEGMENT)


class MpiChannel:
    """Receives land in the channel's own buffers, never in the caller's arrays.

    MPI cannot cancel a message that has begun to arrive, so a direct receive could write into an
    array long after its call had failed.

    Requests start inside `extend`, where no signal handler can run and lose track of one.
    """

    messages = sent_bytes = 0

    def __init__(self, notices: MpiNotices, waiter: Waiter, buffer_bytes: int) -> None:
        self._isend, self._irecv = notices.comm.Isend, notices.comm.Irecv
        self._wait, self._finish_later = waiter.wait, notices.finish_later
        self._buffer_bytes = buffer_bytes
        self._memory: memoryview | None = None  # until a call needs it
        self._buffers: dict[Schedule, tuple[list[memoryview], list[memoryview]]] = {}
        self._outgoing: list[memoryview] = []  # one for each send that may be unfinished
        self._turn = 0
        self._receives: deque[MPI.Request] = deque()
        self._sends: deque[tuple[list[MPI.Request], Sequence[int]]] = deque()

    def landings(self, schedule: Schedule) -> list[memoryview]:
        if not self._memory:
            self._memory = aligned_buffer(self._buffer_bytes * 3 // 2)
        if schedule not in self._buffers:
            size, ahead = schedule.segment_bytes, WINDOW * schedule.depth
            stride, count = size + -size % LINE_BYTES, ahead + messages_in_flight(schedule.depth)
            buffers = [self._memory[index * stride :][:size] for index in range(count)]
            self._buffers[schedule] = buffers[:ahead], buffers[ahead:]
        return self._buffers[schedule][0]

    def begin(self, schedule: Schedule) -> None:
        self._outgoing, self._turn = self._buffers[schedule][1], 0

    def receive(self, starting: Receives | None, senders: Sequence[int]) -> None:
        receives = self._receives
        if starting:
            receives.extend(map(self._irecv, starting[0], starting[1], _TAGS))
        for sender in senders:
            if not receives[0].Test():
                self._wait(receives[0], sender)
            receives.popleft()

    def reserve(self) -> memoryview:
        self.finish_sends(leaving=len(self._outgoing) - 1)
        return self._outgoing[self._turn % len(self._outgoing)]

    def send(self, message: memoryview, targets: Sequence[int]) -> None:
        if len(self._sends) == len(self._outgoing):
            self.finish_sends(leaving=len(self._outgoing) - 1)
        requests: list[MPI.Request] = []
        self._sends.append((requests, targets))
        requests.extend(map(self._isend, repeat(message), targets, _TAGS))
        self._turn += 1
        self.messages += len(targets)
        self.sent_bytes += len(targets) * len(message)

    def finish_sends(self, leaving: int = 0) -> None:
        sends = self._sends
        while len(sends) > leaving:
            for request, target in zip(*sends[0]):
                if not request.Test():
                    self._wait(request, target)
            sends.popleft()

    def progress(self) -> None:
        """MPI moves nothing unless it is called. Testing one unfinished request moves them all."""
        for request in self._receives:
            if not request.Test():
                return
        for requests, _ in self._sends:
            for request in requests:
                if not request.Test():
                    return

    def abandon(self, arrays: object) -> None:
        """The requests hold their buffers."""
        receives = [request for request in self._receives if request]
        for request in receives:
            request.Cancel()
        sends = [request for requests, _ in self._sends for request in requests]
        self._finish_later(receives + sends, arrays)

    def close(self) -> None:
        for each in (self._buffers, self._outgoing, self._receives, self._sends):
            each.clear()
        self._memory = None
