"""The wrapper of one rank: it runs the command, and reports what becomes of it.

mpiexec gives the wrapper a process group, and the command stays in it. So the command gets the
group's signals by itself, and the wrapper only reports them. mpiexec kills all ranks when a wrapper
fails, so that waits until the launcher has let the others save their work.
"""

import os
import signal
import socket
import subprocess
import threading
import time
import tty
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from ringcoll._launch.frames import EXIT, EXITING, MPICH_FILE, SHM_FILE, SIGNAL, START, encode
from ringcoll._launch.processes import (
    FOLDER_VARIABLE,
    FORWARDED,
    MARK_VARIABLE,
    dying_with_parent,
    exit_status,
    place,
    ready,
    this_host,
)
from ringcoll._launch.relay import PIPE_VARIABLE, relay
from ringcoll._launch.runner import RELEASE, WRAPPER_VARIABLE
from ringcoll._runtime.cores import usable_cores
from ringcoll._trace import pipe


def _prepare_environment() -> None:
    os.environ.pop(MARK_VARIABLE, None)
    os.environ.update(own := place())
    if os.environ.get("HOROVOD_ELASTIC") == "1":  # as Horovod's elastic launcher sets them
        os.environ.update({f"HOROVOD_{name.replace('WORLD_', '')}": own[name] for name in own})
    share = usable_cores() / int(os.environ["LOCAL_WORLD_SIZE"])
    os.environ.setdefault("OMP_NUM_THREADS", str(max(int(share), 1)))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")


class _Relay:
    """Starts the relay's process, and holds the ends of the pipes that lead to it."""

    def __init__(self) -> None:
        self._rank = int(os.environ["RANK"])
        pipes = _like_stdout(), os.pipe(), os.pipe(), os.pipe()
        readers, writers = zip(*pipes)
        self.stdout, self.stderr, self._trace, self._reports = writers
        self._pid = os.fork()
        for end in readers if self._pid else (0, *writers):
            os.close(end)
        if not self._pid:
            with suppress(BrokenPipeError):
                relay(self._rank, *readers)
                os._exit(0)
            os._exit(1)
        os.setpgid(self._pid, self._pid)
        os.environ.pop(PIPE_VARIABLE, None)
        pipe.offer(self._trace)

    def report(self, kind: str, text: object) -> None:
        for frame in encode(self._rank, kind, str(text).encode()):
            with suppress(OSError):  # the launcher has gone, or the rank has ended
                os.write(self._reports, frame)

    def finish(self) -> bool:
        """Whether it has passed everything on."""
        os.close(self._trace)
        os.close(self._reports)
        return not os.waitpid(self._pid, 0)[1]


def _like_stdout() -> tuple[int, int]:
    """A terminal where mpiexec gives one, as Open MPI's does: C code then flushes every line."""
    if os.isatty(1):
        with suppress(OSError):
            reader, writer = os.openpty()
            tty.setraw(writer)
            return reader, writer
    return os.pipe()


def _report_signals(relay: _Relay, released: SimpleQueue[int]) -> int:
    """To the launcher, and to `runner.py`. Returns this end of the socket to the latter."""
    reader, writer = (end.detach() for end in socket.socketpair())
    os.set_inheritable(reader, True)
    os.environ[WRAPPER_VARIABLE] = f"{reader},{os.fstat(reader).st_ino}"
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in FORWARDED:
        signal.signal(number, lambda number, _: relay.report(SIGNAL, number))
    signal.signal(RELEASE, lambda number, _: released.put(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    return writer


def _report_exiting(relay: _Relay, runner: int) -> None:
    ready([runner])
    status, aborts = os.read(runner, 2)
    relay.report(EXITING, f"{status} {aborts}")


def _report_shm_files(relay: _Relay, pid: int) -> None:
    paths, pause = set[bytes](), 0.02
    with suppress(OSError):
        while not paths:
            time.sleep(pause)
            pause *= 1.05  # MPI usually starts early or never
            with open(f"/proc/{pid}/maps", "rb") as maps:
                paths.update(MPICH_FILE.findall(maps.read()))
    for path in paths:
        relay.report(SHM_FILE, path.decode())


def _run(command: list[str], relay: _Relay, runner: int) -> int:
    folder = os.environ.pop(FOLDER_VARIABLE, None)
    try:
        action = f"enter the working directory {folder!r} on {os.uname().nodename}"
        if folder:
            os.chdir(folder)
            os.environ["PWD"] = folder
        action = f"run {command[0]!r}"
        child = subprocess.Popen(
            command,
            stdout=relay.stdout,
            stderr=relay.stderr,
            close_fds=False,  # one of them is the rank's line to mpiexec
            preexec_fn=dying_with_parent(),
        )
    except OSError as error:
        os.write(relay.stderr, f"cannot {action}: {error.strerror}\n".encode())
        return 127
    finally:
        for end in (0, relay.stdout, relay.stderr):
            os.close(end)
        relay.report(START, f"{os.getpgrp()} {this_host()}")
    _in_background(_report_shm_files, relay, child.pid)
    _in_background(_report_exiting, relay, runner)
    return child.wait()


def _in_background(function: Callable[[_Relay, int], None], relay: _Relay, number: int) -> None:
    """Signals must interrupt the main thread, which runs their handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [*FORWARDED, RELEASE])
    threading.Thread(target=function, args=(relay, number), daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def main(command: list[str]) -> int:
    dying_with_parent()()
    signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)  # in the relay, for good
    if os.getpgrp() != os.getpid():  # a site's script lies between mpiexec and the wrapper
        os.setpgrp()
    _prepare_environment()
    relay, released = _Relay(), SimpleQueue[int]()
    status = _run(command, relay, _report_signals(relay, released))
    relay.report(EXIT, status)
    if relay.finish() and status:
        released.get()
    return exit_status(status)
