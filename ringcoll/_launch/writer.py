"""Writes to the launcher's stdout or stderr from a thread, so that a slow reader stops no timer."""

import codecs
import os
import select
import threading
from queue import SimpleQueue
from typing import TextIO

from ringcoll._launch.processes import ready


def _descriptor(stream: TextIO) -> int | None:
    """None for a stream that takes only text, such as a notebook's."""
    try:
        return stream.buffer.fileno()
    except (AttributeError, OSError):
        return None


def same_file(first: TextIO, second: TextIO) -> bool:
    one, other = _descriptor(first), _descriptor(second)
    return one is not None and other is not None and os.path.sameopenfile(one, other)


class Writer:
    def __init__(self, stream: TextIO) -> None:
        stream.flush()
        self.error: OSError | None = None  # the first
        self._stream = stream
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._queued_bytes = self._written_bytes = 0
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def backlog_bytes(self) -> int:
        return self._queued_bytes - self._written_bytes

    def write(self, data: bytes) -> None:
        self._queued_bytes += len(data)
        self._queue.put(data)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _work(self) -> None:
        descriptor = _descriptor(self._stream)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for data in iter(self._queue.get, None):
            try:
                if descriptor is None:
                    print(decoder.decode(data), end="", file=self._stream, flush=True)
                else:
                    _write_all(descriptor, memoryview(data))
            except OSError as error:
                self.error = self.error or error
            self._written_bytes += len(data)


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # any process that shares the file can make it non-blocking
            ready([descriptor], event=select.POLLOUT)
