"""The launcher's stdout and stderr."""

import io
import sys
from collections.abc import Collection

from ringcoll._launch.frames import STDERR, STDOUT
from ringcoll._launch.lines import Lines, Source
from ringcoll._launch.writer import Writer, same_file

_MOST_BACKLOG_BYTES = 4 << 20


class Output:
    def __init__(self, tagged: bool, shown_ranks: Collection[int] | None) -> None:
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
        # Errors are shown from every rank.
        if stream == STDERR or self._shown_ranks is None or rank in self._shown_ranks:
            tag = f"[1,{rank}]<{stream}>:".encode() if self._tagged else b""
            self._lines[stream].add(Source(rank, stream, tag), text)

    def add_from_mpiexec(self, text: bytes) -> None:
        if text:
            self._lines[STDERR].add(Source(None, STDERR, b""), text)

    def say(self, text: str) -> None:
        self.add_from_mpiexec(f"ringcoll: {text}\n".encode())

    def advance(self, seconds: float) -> None:
        for lines in self._files:
            lines.advance(seconds)

    def flush(self) -> None:
        for lines in self._files:
            lines.finish()

    def close(self) -> None:
        self.flush()
        for writer in self._writers:
            writer.close()
