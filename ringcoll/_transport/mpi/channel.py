"""Segments over mpi4py's point-to-point calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import TYPE_CHECKING

import numpy as np

from ringcoll._algorithms.choose import LINE_BYTES
from ringcoll._algorithms.schedule import WINDOW, Schedule, messages_in_flight
from ringcoll._health.deadlines import Waiter
from ringcoll._transport.mpi.library import MessageTag
from ringcoll._transport.mpi.notices import MpiNotices

if TYPE_CHECKING:
    from mpi4py import MPI


class MpiChannel:
    """Receives land in the channel's own buffers, never in the caller's arrays.

    MPI cannot cancel a message that has begun to arrive, so a direct receive could write into an
    array long after its call had failed.

    Requests start inside `extend`, where no signal handler can run and lose track of one.
    """

    messages = sent_bytes = 0
    _reserved: memoryview | None = None

    def __init__(self, notices: MpiNotices, waiter: Waiter, buffer_bytes: int) -> None:
        self._comm, self._wait, self._finish_later = notices.comm, waiter.wait, notices.finish_later
        memory = np.empty(buffer_bytes * 3 // 2 + LINE_BYTES, np.uint8)  # untouched until needed
        self._memory = memory[-memory.ctypes.data % LINE_BYTES :].data
        self._buffers: dict[tuple[int, int], list[memoryview]] = {}
        self._spare: list[memoryview] = []
        self._senders: Iterator[int] = iter(())
        self._receives: deque[tuple[MPI.Request, memoryview]] = deque()
        self._taken = self._most_sends = 0
        self._sends: deque[tuple[list[MPI.Request], Sequence[int], memoryview | None]] = deque()

    def begin(self, schedule: Schedule, senders: Iterator[int]) -> None:
        size, depth = key = schedule.segment_bytes, schedule.depth
        self._most_sends, ahead = messages_in_flight(depth), WINDOW * depth
        if key not in self._buffers:
            stride = size + -size % LINE_BYTES
            starts = range(0, (self._most_sends + ahead) * stride, stride)
            self._buffers[key] = [self._memory[start : start + size] for start in starts]
        self._spare, self._senders = self._buffers[key], senders
        self._post_receives(ahead)

    def receive(self, source: int) -> memoryview:
        request, buffer = self._receives[self._taken]
        self._taken += 1
        if not request.Test():
            self._wait(request, source)
        return buffer

    def release(self) -> None:
        taken, self._taken = self._taken, 0
        for _ in range(taken):
            self._spare.append(self._receives.popleft()[1])
        self._post_receives(taken)

    def reserve(self) -> memoryview:
        self.finish_sends(leaving=self._most_sends - 1)
        self._reserved = self._spare.pop()
        return self._reserved

    def send(self, message: memoryview, targets: Sequence[int]) -> None:
        if len(self._sends) == self._most_sends:
            self.finish_sends(leaving=self._most_sends - 1)
        requests: list[MPI.Request] = []
        self._sends.append((requests, targets, self._reserved))
        self._reserved = None
        requests.extend(map(self._comm.Isend, repeat(message), targets, repeat(MessageTag.SEGMENT)))
        self.messages += len(targets)
        self.sent_bytes += len(targets) * len(message)

    def finish_sends(self, leaving: int = 0) -> None:
        while len(self._sends) > leaving:
            requests, targets, buffer = self._sends[0]
            for request, target in zip(requests, targets):
                if not request.Test():
                    self._wait(request, target)
            self._sends.popleft()
            if buffer is not None:
                self._spare.append(buffer)

    def progress(self) -> None:
        """MPI moves nothing unless it is called. Testing one unfinished request moves them all."""
        for request, _ in self._receives:
            if not request.Test():
                return
        for requests, _, _ in self._sends:
            for request in requests:
                if not request.Test():
                    return

    def abandon(self, arrays: object) -> None:
        """The requests hold their buffers."""
        receives = [request for request, _ in self._receives if request]
        for request in receives:
            request.Cancel()
        sends = [request for requests, _, _ in self._sends for request in requests]
        self._finish_later(receives + sends, arrays)

    def close(self) -> None:
        for each in (self._buffers, self._spare, self._receives, self._sends):
            each.clear()
        self._memory, self._reserved = memoryview(b""), None

    def _post_receives(self, count: int) -> None:
        for source in islice(self._senders, count):
            buffer = self._spare.pop()
            started = map(self._comm.Irecv, [buffer], [source], [MessageTag.SEGMENT])
            self._receives.extend(zip(started, [buffer]))
