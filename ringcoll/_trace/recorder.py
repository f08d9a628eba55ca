"""Records this rank's calls while there is a sink for them, and sends them on from a thread."""

import atexit
import os
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from ringcoll._runtime.launcher import parent_place
from ringcoll._runtime.lock import Lock
from ringcoll._trace import pipe
from ringcoll._trace.records import DONE, FAILED, UNFINISHED, Batch, CallRecord, Span

_FLUSH_SECONDS = 0.05  # what a rank that is killed may lose
_MOST_RECORDS = 1024
_LONGEST_LABEL = 200

Result = TypeVar("Result")


class Sink(Protocol):
    def send(self, data: bytes) -> None:
        """Called at every flush, with no data if nothing has happened."""


class RingId(NamedTuple):
    name: str
    members: list[int]


class Recorder:
    def __init__(self) -> None:
        self.sinks: list[Sink] = []
        self._made: Counter[int] = Counter()
        self._rank = 0
        # Steady, and yet near the other hosts' clocks before any call has aligned them.
        self._epoch = time.time() - time.monotonic()
        self._running: dict[tuple[str, int], tuple[RingId, str, float]] = {}
        self._records: deque[tuple[RingId, CallRecord] | Span] = deque()
        self._most_records = _MOST_RECORDS
        self._lock = Lock()
        self._thread: threading.Thread | None = None

    def identify(self, members: list[int], rank: int) -> RingId:
        """For a ring about to be made. Its members make their rings in one order, and so agree."""
        self._rank = members[rank]
        if not parent_place() and (sink := pipe.accept()):
            self.add(sink)
        digest = zlib.crc32(repr(members).encode())
        self._made[digest] += 1
        return RingId(f"{digest:08x}.{self._made[digest]}", members)

    def adopt(self, ring: RingId, name: str) -> RingId:
        """Take the first member's name for it: some may have counted attempts that failed."""
        digest, count = name.split(".")
        self._made[int(digest, 16)] = max(self._made[int(digest, 16)], int(count))
        return ring._replace(name=name)

    def add(self, sink: Sink) -> None:
        with self._lock:
            self.flush()
            self.sinks.append(sink)
            if not self._thread:
                self._thread = threading.Thread(target=self._keep_flushing, daemon=True)
                self._thread.start()
                atexit.unregister(self._at_exit)
                atexit.register(self._at_exit)

    def remove(self, sink: Sink) -> None:
        with self._lock:
            self.flush()
            self.sinks.remove(sink)

    def record(
        self,
        ring: RingId,
        number: int,
        label: str,
        call: Callable[[], Result],
        waited: Callable[[], float] | None = None,
    ) -> Result:
        """Make `call`. All of its time counts as waiting if it fails or there is no `waited`."""
        if not self.sinks:
            return call()
        key, label, state = (ring.name, number), label[:_LONGEST_LABEL], FAILED
        before, start = waited() if waited else 0.0, self._now()
        try:
            self._running[key] = ring, label, start
            result = call()
            state = DONE
            return result
        finally:
            end = self._now()
            self._running.pop(key, None)
            wait = waited() - before if waited and state == DONE else end - start
            self._keep((ring, CallRecord(*key, label, start, end, wait, state)), state == FAILED)

    def span(self, track: str, label: str, start: float, end: float, **details: Any) -> None:
        """Times are from time.monotonic()."""
        track = track[:_LONGEST_LABEL]
        self._keep(Span(track, label, start + self._epoch, end + self._epoch, details), False)

    def flush(self) -> None:
        with self._lock:
            # Running calls go first, so that the record of a call's end replaces them.
            batch, now = Batch(self._rank, {}, [], []), self._now()
            records: list[tuple[RingId, CallRecord] | Span] = [
                (
                    ring,
                    CallRecord(
                        *key, label, start, max(now, start), max(now - start, 0), UNFINISHED
                    ),
                )
                for key, (ring, label, start) in self._running.copy().items()
            ]
            records += [self._records.popleft() for _ in range(len(self._records))]
            for record in records:
                if isinstance(record, Span):
                    batch.spans.append(record)
                else:
                    batch.members[record[0].name] = record[0].members
                    batch.calls.append(record[1])
            data = batch.encode() if records else b""
            for sink in self.sinks:
                sink.send(data)

    def disown(self) -> None:
        """In a forked child, whose own rings are no part of the job's trace."""
        self._lock, self._thread = Lock(), None
        self.sinks.clear()

    def _now(self) -> float:
        return time.monotonic() + self._epoch

    def _keep(self, record: tuple[RingId, CallRecord] | Span, urgent: bool) -> None:
        self._records.append(record)
        if urgent or len(self._records) >= self._most_records:
            self.flush()

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(_FLUSH_SECONDS)
            with self._lock:
                if not self.sinks:
                    self._thread = None
                    return
                self.flush()

    def _at_exit(self) -> None:
        """Later exit handlers may still make calls, and submitted ones have yet to finish."""
        self._most_records = 1
        self.flush()


recorder = Recorder()
os.register_at_fork(after_in_child=recorder.disown)
