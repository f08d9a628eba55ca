"""The pipe from a rank to its wrapper under `ringcoll run --trace`."""

import os
from contextlib import suppress

# The launcher sets the first for the wrapper, which sets the second for the rank.
WANTED_VARIABLE = "RINGCOLL_TRACE_WANTED"
_ADDRESS_VARIABLE = "RINGCOLL_TRACE_PIPE"


def offer(writer: int) -> None:
    """In the wrapper."""
    os.environ.pop(_ADDRESS_VARIABLE, None)  # of a job whose rank has started this one
    if os.environ.pop(WANTED_VARIABLE, None):
        os.set_inheritable(writer, True)
        os.environ[_ADDRESS_VARIABLE] = f"{os.getpid()},{writer},{os.fstat(writer).st_ino}"


class PipeSink:
    def __init__(self, writer: int) -> None:
        self._writer = writer

    def send(self, data: bytes) -> None:
        with suppress(OSError):  # the launcher has gone
            while data:
                data = data[os.write(self._writer, data) :]


def accept() -> PipeSink | None:
    """In the rank, once. A program between it and the wrapper may have closed the descriptor."""
    if address := os.environ.pop(_ADDRESS_VARIABLE, None):
        wrapper, writer, inode = address.split(",")
        for path in (f"/dev/fd/{writer}", f"/proc/{wrapper}/fd/{writer}"):
            with suppress(OSError):
                if os.stat(path).st_ino == int(inode):
                    return PipeSink(os.open(path, os.O_WRONLY))
    return None
