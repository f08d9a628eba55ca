"""Facts about processes and signals that the launcher and the ranks' wrappers share."""

import ctypes
import os
import select
import signal
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache

# What terminals, schedulers and users send to a job.
FORWARDED = (
    *(signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM),
)
# Its value tells one job's mpiexec, and that one's helpers, from all other processes.
MARK_VARIABLE = "RINGCOLL_MPIEXEC_MARK"
FOLDER_VARIABLE = "RINGCOLL_WORKING_DIRECTORY"
_PR_SET_PDEATHSIG = 1
# torchrun's name, then Open MPI's and Hydra's.
_PLACE_VARIABLES = (
    ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
)


def place() -> dict[str, str]:
    return {
        ours: next(filter(None, map(os.environ.get, theirs)), "1")
        for ours, *theirs in _PLACE_VARIABLES
    }


@cache
def this_host() -> str:
    """A short name that two processes share if a process id means the same to both."""
    facts = [os.uname().nodename]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        facts += [boot.read().strip(), str(os.stat("/proc/self/ns/pid").st_ino)]
    return f"{zlib.crc32(os.fsencode(repr(facts))):08x}"


def dying_with_parent() -> Callable[[], None]:
    """A function after which its process is killed when its parent dies (on Linux)."""
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def kill_helpers(environment: Mapping[str, str]) -> None:
    """Of an mpiexec that had these variables: it leaves behind an ssh whose host is silent."""
    mark = environment[MARK_VARIABLE].encode()
    for pid in filter(str.isdecimal, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as variables:
            # An ssh that others share, by ControlPersist, has closed its stderr.
            if mark in variables.read() and os.readlink(f"/proc/{pid}/fd/2") != os.devnull:
                os.kill(int(pid), signal.SIGKILL)


def ready(
    descriptors: Iterable[int], seconds: float | None = None, event: int = select.POLLIN
) -> list[int]:
    """As `select.select`, which fails for descriptors above 1023."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, event)
    return [descriptor for descriptor, _ in poller.poll(seconds and seconds * 1000)]


def exit_status(status: int) -> int:
    """As a shell gives it, from one that is negative for a signal."""
    return status if status >= 0 else 128 - status
