"""A trace without the launcher: the ranks send their records to rank 0, which writes the file."""

from __future__ import annotations

import sys
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from ringcoll._front import Collector, keep_forever, load_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

_TAG = 1
_BEGIN, _END = b"\n", b""
_MOST_SENDS = 64  # in flight; rank 0 may not be tracing, so further batches are dropped
_CLOSE_SECONDS = 2.0  # for the other side, which may have failed or may never stop


class Sender:
    """A sink on the other ranks."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm = comm
        self._sends: deque[MPI.Request] = deque()
        self.send(_BEGIN)

    def send(self, data: bytes) -> None:
        if self._in_flight() < _MOST_SENDS and data:
            self._sends.append(self._comm.Issend(data, 0, _TAG))

    def close(self, exiting: bool) -> None:
        self._sends.append(self._comm.Issend(_END, 0, _TAG))
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self._in_flight() and time.monotonic() < deadline:
            time.sleep(0.002)
        if self._sends:
            keep_forever(self._sends)

    def _in_flight(self) -> int:
        while self._sends and self._sends[0].Test():
            self._sends.popleft()
        return len(self._sends)


class Receiver:
    """The sink on rank 0. With no `comm`, the trace has this rank alone."""

    def __init__(self, comm: MPI.Intracomm | None, path: str) -> None:
        self._collector = Collector(path)
        self._comm: Any = comm
        self._sources = set(range(1, comm.Get_size())) if comm else set()  # that have not ended
        self._begun: set[int] = set()
        self._receives: dict[int, tuple[MPI.Request, bytearray]] = {}

    def send(self, data: bytes) -> None:
        self._collector.feed(0, data)
        for source in list(self._sources):
            while source in self._sources and (message := self._receive(source)) is not None:
                self._collector.feed(source, message)
                if message == _END:
                    self._sources.remove(source)
        self._collector.checkpoint()

    def close(self, exiting: bool) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        while self._sources & self._begun and time.monotonic() < deadline:
            time.sleep(0.002)
            self.send(b"")
        if self._receives:
            keep_forever(self._receives)
        lines = self._collector.close(exiting and bool(self._comm) and self._sources <= self._begun)
        print("\n".join(f"ringcoll: {line}" for line in lines), file=sys.stderr)

    def _receive(self, source: int) -> bytes | None:
        if source not in self._receives:
            status = load_mpi().Status()
            if not (message := self._comm.Improbe(source, _TAG, status)):
                return None
            self._begun.add(source)
            buffer = bytearray(status.Get_count())
            self._receives[source] = message.Irecv(buffer), buffer
        return bytes(self._receives.pop(source)[1]) if self._receives[source][0].Test() else None
