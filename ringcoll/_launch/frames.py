"""What the ranks tell the launcher: lines of text, each short enough for one write to a pipe."""

import base64
import re
import select
from typing import NamedTuple

# The kinds of frame.
STDOUT, STDERR = "stdout", "stderr"
TRACE = "trace"  # the records of the rank's calls
START = "start"  # the rank's process group, and its host
SIGNAL = "signal"  # the number of one that the process group has received
EXITING = "exiting"  # the status of a Python program that has ended, and whether it will abort
EXIT = "exit"  # the status, negative for a signal
SHM_FILE = "shm_file"  # the path of one that stays behind if the rank is killed

# MPICH 5 removes these files only in MPI_Finalize.
MPICH_FILE = re.compile(rb"/dev/shm/mpich_(?:shm|vci)_\w+")

_MARK = b"\x1eringcoll "
_FRAME = re.compile(re.escape(_MARK) + rb"(\d+) (\w+) ([A-Za-z0-9+/]*={0,2})\r?\n")
_PAYLOAD_BYTES = (select.PIPE_BUF - 64) * 3 // 4


class Frame(NamedTuple):
    rank: int
    kind: str
    payload: bytes


def encode(rank: int, kind: str, payload: bytes) -> list[bytes]:
    pieces = (payload[at : at + _PAYLOAD_BYTES] for at in range(0, len(payload), _PAYLOAD_BYTES))
    return [b"%s%d %s %s\n" % (_MARK, rank, kind.encode(), base64.b64encode(p)) for p in pieces]


class Decoder:
    """Reads one pipe, in which other text may lie between the frames."""

    def __init__(self) -> None:
        self.unfinished = b""

    def feed(self, data: bytes) -> tuple[list[Frame], bytes]:
        """The frames that are now complete, and the other lines."""
        lines, newline, self.unfinished = (self.unfinished + data).rpartition(b"\n")
        frames = []

        def take(match: re.Match[bytes]) -> bytes:
            try:
                frames.append(Frame(int(match[1]), match[2].decode(), base64.b64decode(match[3])))
            except ValueError:
                return match[0]
            return b""

        return frames, _FRAME.sub(take, lines + newline)
