"""Segments over mpi4py's point-to-point calls."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from ringcoll._link.job import Tag
from ringcoll._link.waiting import Waiter
from ringcoll._schedule import WINDOW

if TYPE_CHECKING:
    from mpi4py import MPI

# With fewer sends in flight than two windows, every rank could end up waiting for a free buffer.
_MOST_SENDS = 2 * WINDOW
_RECEIVES_AHEAD = WINDOW


class MpiChannel:
    """Receives land in the channel's own buffers, never in the caller's arrays.

    MPI cannot cancel a message that has begun to arrive, so a direct receive could write into an
    array long after its call had failed.
    """

    def __init__(self, comm: MPI.Intracomm, waiter: Waiter, segment_bytes: int) -> None:
        self._comm = comm
        self._wait = waiter.wait
        self._segment_bytes = segment_bytes
        self._spare: list[memoryview] = []
        self._sources: Iterator[int] = iter(())
        self._receives: deque[tuple[MPI.Request, memoryview]] = deque()
        self._sends: deque[tuple[MPI.Request, int, memoryview | None]] = deque()
        self._messages = self._sent_bytes = 0

    def expect(self, sources: Iterator[int]) -> None:
        """Name the sender of each segment to come, so that receives can be posted early."""
        self._sources = sources
        self._post(_RECEIVES_AHEAD)

    def receive(self, source: int) -> memoryview:
        request, buffer = self._receives[0]
        self._wait(request, source)
        return buffer

    def release(self, source: int) -> None:
        """The segment that `receive` returned is no longer needed."""
        self._spare.append(self._receives.popleft()[1])
        self._post(1)

    def reserve(self) -> memoryview:
        self._retire(_MOST_SENDS - 1)
        return self._buffer()

    def send(self, target: int, buffer: memoryview, size: int) -> None:
        self._start(target, buffer[:size], buffer)

    def send_unpacked(self, target: int, memory: memoryview) -> None:
        self._retire(_MOST_SENDS - 1)
        self._start(target, memory, None)

    def progress(self) -> None:
        """MPI moves nothing unless it is called."""
        for request, _, _ in self._sends:
            request.Test()
        for request, _ in self._receives:
            request.Test()

    def traffic(self) -> tuple[int, int]:
        return self._messages, self._sent_bytes

    def flush(self) -> None:
        self._retire(0)

    def close(self) -> None:
        self._spare.clear()
        for request, _ in self._receives:
            if request:
                request.Cancel()
                request.Test()

    def _start(self, target: int, memory: memoryview, buffer: memoryview | None) -> None:
        self._sends.append((self._comm.Isend(memory, target, Tag.SEGMENT), target, buffer))
        self._messages += 1
        self._sent_bytes += len(memory)

    def _post(self, count: int) -> None:
        for source in islice(self._sources, count):
            buffer = self._buffer()
            self._receives.append((self._comm.Irecv(buffer, source, Tag.SEGMENT), buffer))

    def _retire(self, most_left: int) -> None:
        sends = self._sends
        while len(sends) > most_left:
            request, target, buffer = sends[0]
            self._wait(request, target)
            sends.popleft()
            if buffer is not None:
                self._spare.append(buffer)

    def _buffer(self) -> memoryview:
        if self._spare:
            return self._spare.pop()
        memory = np.empty(self._segment_bytes + 64, np.uint8)
        return memory[-memory.ctypes.data % 64 :][: self._segment_bytes].data
