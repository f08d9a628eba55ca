"""The launcher's stdout, stderr and trace."""

import io
import sys
from collections.abc import Collection

from ringcoll._launch.frames import STDERR, STDOUT, TRACE
from ringcoll._launch.lines import Lines, Stream
from ringcoll._launch.writer import Writer, same_file
from ringcoll._trace.collector import Collector

_MOST_BACKLOG_BYTES = 4 << 20


class Output:
    def __init__(
        self, tagged: bool, shown_ranks: Collection[int] | None, trace: str | None
    ) -> None:
        try:
            self._trace = None if trace is None else Collector(trace)
        except OSError as error:
            raise ValueError(f"cannot write the trace to {trace!r}: {error.strerror}") from None
        self._tagged = tagged
        self._shown_ranks = shown_ranks
        stdout, stderr = sys.stdout or io.StringIO(), sys.stderr or io.StringIO()
        streams = [stdout] if same_file(stdout, stderr) else [stdout, stderr]
        self._writers = list(map(Writer, streams))
        self._files = [Lines(writer.write) for writer in self._writers]
        self._lines = {STDOUT: self._files[0], STDERR: self._files[-1]}

    @property
    def backed_up(self) -> bool:
        """Whether the ranks should wait for whoever reads their output."""
        return any(writer.backlog_bytes > _MOST_BACKLOG_BYTES for writer in self._writers)

    @property
    def error(self) -> OSError | None:
        return next((writer.error for writer in self._writers if writer.error), None)

    def add(self, rank: int, stream: str, text: bytes) -> None:
        if stream == TRACE:
            if self._trace:
                self._trace.feed(rank, text)
        # Errors are shown from every rank.
        elif stream == STDERR or self._shown_ranks is None or rank in self._shown_ranks:
            tag = f"[1,{rank}]<{stream}>:".encode() if self._tagged else b""
            self._lines[stream].add(Stream(rank, stream, tag), text)

    def add_from_mpiexec(self, text: bytes) -> None:
        if text:
            self._lines[STDERR].add(Stream(None, STDERR, b""), text)

    def say(self, text: str) -> None:
        self.add_from_mpiexec(f"ringcoll: {text}\n".encode(errors="backslashreplace"))

    def advance(self, seconds: float) -> None:
        for lines in self._files:
            lines.advance(seconds)
        if self._trace:
            self._trace.checkpoint()

    def flush(self) -> None:
        for lines in self._files:
            lines.finish()

    def close(self) -> None:
        for line in self._trace.close() if self._trace else ():
            self.say(line)
        self.flush()
        for writer in self._writers:
            writer.close()
