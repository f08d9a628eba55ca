"""Turns the ranks' frames back into whole lines."""

import base64
import re
import sys
from collections import defaultdict
from collections.abc import Collection

from ringcoll._launch.rank import EXIT, FRAME_MARK, LITTER, MPICH_FILE, STDERR, STDOUT

_FRAME = re.compile(re.escape(FRAME_MARK) + rb"(\d+) (\w+) ((?:[\w+/=]{4})*)\r?\n")
_LONGEST_LINE_BYTES = 16 << 20


class Output:
    def __init__(self, tagged: bool, shown_ranks: Collection[int] | None) -> None:
        self._tagged = tagged
        self._shown_ranks = shown_ranks
        self._unparsed = b""
        self._unfinished: dict[tuple[int, str], bytearray] = defaultdict(bytearray)
        self.statuses: dict[int, int] = {}  # in the order in which the ranks ended
        self.litter: set[bytes] = set()  # files that the ranks leave if they are killed

    def feed(self, data: bytes) -> None:
        complete, newline, self._unparsed = (self._unparsed + data).rpartition(b"\n")
        text = complete + newline
        for frame in _FRAME.finditer(text):
            rank, kind, payload = int(frame[1]), frame[2].decode(), base64.b64decode(frame[3])
            if kind == EXIT:
                self.statuses[rank] = int(payload)
            elif kind == LITTER:
                self.litter.update(MPICH_FILE.findall(payload))
            else:
                self._add(rank, kind, payload)
        _write(STDERR, _FRAME.sub(b"", text))  # mpiexec's own words

    def finish(self) -> None:
        for (rank, kind), rest in self._unfinished.items():
            if rest:
                self._add(rank, kind, b"\n")
        _write(STDERR, self._unparsed)

    def _add(self, rank: int, kind: str, payload: bytes) -> None:
        held = self._unfinished[rank, kind]
        held += payload
        # A carriage return ends a line too, so that progress bars move; but it may be half a CRLF.
        end = max(payload.rfind(b"\n"), payload.rfind(b"\r", 0, -1)) + 1
        if end or len(held) > _LONGEST_LINE_BYTES:
            end = len(held) - len(payload) + end if end else len(held)
            lines = bytes(held[:end]).splitlines(keepends=True)
            del held[:end]
            tag = f"[1,{rank}]<{kind}>:".encode() if self._tagged else b""
            # Errors are shown from every rank.
            if kind == STDERR or self._shown_ranks is None or rank in self._shown_ranks:
                _write(kind, b"".join(tag + line for line in lines))


def _write(kind: str, data: bytes) -> None:
    stream = sys.stdout if kind == STDOUT else sys.stderr
    if hasattr(stream, "buffer"):
        stream.buffer.write(data)
    else:  # a notebook's
        stream.write(data.decode(errors="replace"))
    stream.flush()
