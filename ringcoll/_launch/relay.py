"""Carries one rank's output and reports to the launcher, in frames.

It is a process outside the rank's group, so that it outlives the SIGKILL with which mpiexec ends a
job, and still passes on what the rank wrote last.
"""

import fcntl
import math
import os
import select
from collections.abc import Iterable
from contextlib import suppress

from ringcoll._launch.frames import STDERR, STDOUT, TRACE, encode
from ringcoll._launch.processes import ready, this_host
from ringcoll._runtime.clock import awake_seconds

# The address of a pipe that the launcher reads.
PIPE_VARIABLE = "RINGCOLL_LAUNCHER_PIPE"
# For the output of processes that the rank leaves running. They may never end.
_LINGER_SECONDS = 3.0
_TICK_SECONDS = 0.05
_READ_BYTES = 1 << 20  # all that a pipe can hold


def pipe_address(pipe: int) -> str:
    """By which the same user's processes on this host can open the pipe (on Linux)."""
    return f"{this_host()},{os.fstat(pipe).st_ino},/proc/{os.getpid()}/fd/{pipe}"


def relay(rank: int, stdout: int, stderr: int, trace: int, reports: int) -> None:
    """`reports` carries ready frames, and closes when the rank has ended."""
    target = _open_target()
    kinds = {stdout: STDOUT, stderr: STDERR, trace: TRACE}
    pipes, deadline = [*kinds, reports], math.inf
    # On this clock a long wait for a slow reader hardly counts, so the pipes are always emptied.
    while pipes and awake_seconds() < deadline:
        for pipe in ready(pipes, None if reports in pipes else _TICK_SECONDS):
            if not (data := _read(pipe)):
                pipes.remove(pipe)
            frames = encode(rank, kinds[pipe], data) if pipe in kinds else data.splitlines(True)
            _send(target, frames)
        if reports not in pipes:
            deadline = min(deadline, awake_seconds() + _LINGER_SECONDS)


def _open_target() -> int:
    """The launcher's own pipe if it is on this host, since mpiexec drops output when it aborts."""
    with suppress(KeyError, OSError):
        host, inode, path = os.environ[PIPE_VARIABLE].split(",")
        if host == this_host() and os.stat(path).st_ino == int(inode):
            return os.open(path, os.O_WRONLY)
    # mpiexec mixes what it reads from the ranks, so a read must not end inside a frame. A pipe of
    # the smallest size is writable only when it is empty, and so holds one frame at a time.
    # stderr, because Open MPI makes stdout a terminal.
    with suppress(AttributeError, OSError):
        fcntl.fcntl(2, fcntl.F_SETPIPE_SZ, 1)
    return 2


def _read(pipe: int) -> bytes:
    try:
        return os.read(pipe, _READ_BYTES)
    except OSError:  # how a terminal says that it has closed
        return b""


def _send(target: int, frames: Iterable[bytes]) -> None:
    for frame in frames:
        os.write(target, frame)
        ready([target], event=select.POLLOUT)
