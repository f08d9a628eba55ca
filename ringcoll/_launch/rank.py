"""What mpiexec really starts for each rank: it runs the command and reports to the supervisor.

Launchers mix the ranks' output in mid-line, and each tags it and reports failures in its own way.
So output travels in frames that are short enough to be written in one piece.

This file runs as a script, with only the standard library, so that it starts at once.
"""

import base64
import ctypes
import math
import os
import re
import runpy
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote, unquote

FRAME_MARK = b"\x1eringcoll "
STDOUT, STDERR, EXIT, LITTER = "stdout", "stderr", "exit", "litter"
# MPICH 5 removes these files only in MPI_Finalize.
MPICH_FILE = re.compile(rb"/dev/shm/mpich_(?:shm|vci)_\w+")
_FRAME_PAYLOAD_BYTES = (select.PIPE_BUF - 64) * 3 // 4
_PR_SET_PDEATHSIG = 1

# torchrun's name, then Open MPI's and Hydra's.
_PLACE_VARIABLES = (
    ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"),
    ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"),
    ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
)


def protect(word: str) -> str:
    """mpiexec would read ':' as the start of another program, and may drop quotes and blanks."""
    return quote(word, safe="/=,@+", errors="surrogateescape") or "%00"


def _restore(word: str) -> str:
    return "" if word == "%00" else unquote(word, errors="surrogateescape")


def dying_with_parent(signal_number: int) -> Callable[[], None]:
    """A function after which its process gets the signal when its parent dies (on Linux)."""
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal_number))


def _prepare_environment() -> None:
    for ours, *theirs in _PLACE_VARIABLES:
        os.environ[ours] = next(filter(None, map(os.environ.get, theirs)), "1")
    path = os.path.join(os.path.dirname(__file__), os.pardir, "_link", "cores.py")
    share = runpy.run_path(path)["usable_cores"]() / int(os.environ["LOCAL_WORLD_SIZE"])
    os.environ.setdefault("OMP_NUM_THREADS", str(max(int(share), 1)))
    os.environ.setdefault("PYTHONUNBUFFERED", "1")


def _report(kind: str, payload: bytes) -> None:
    header = f"{os.environ['RANK']} {kind} ".encode()
    os.write(sys.stdout.fileno(), FRAME_MARK + header + base64.b64encode(payload) + b"\n")


def _report_litter(pid: int) -> bool:
    paths = set()
    with suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        paths = set(MPICH_FILE.findall(maps.read()))
    for path in paths:
        _report(LITTER, path)
    return bool(paths)


def _relay(child: subprocess.Popen[bytes]) -> None:
    """Until the child has ended: its own children may hold the pipes open for longer."""
    assert child.stdout and child.stderr
    kinds = {child.stdout.fileno(): STDOUT, child.stderr.fileno(): STDERR}
    start = next_look = time.monotonic()
    while kinds:
        if (now := time.monotonic()) >= next_look:
            # MPI usually starts early or never, so look less and less often.
            next_look = math.inf if _report_litter(child.pid) else now + 0.02 + (now - start) / 20
        ended = child.poll() is not None
        ready = select.select(list(kinds), [], [], 0 if ended else min(next_look - now, 0.5))[0]
        for pipe in ready:
            if payload := os.read(pipe, _FRAME_PAYLOAD_BYTES):
                _report(kinds[pipe], payload)
            else:
                del kinds[pipe]
        if ended and not ready:
            return


def _run(command: list[str]) -> int | None:
    """The command's status, or None if the launcher ended it."""
    try:
        child = subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            close_fds=False,  # one of them is the rank's line to the launcher
            preexec_fn=dying_with_parent(signal.SIGKILL),
        )
    except OSError as error:
        _report(STDERR, f"cannot run {command[0]!r}: {error.strerror}\n".encode())
        return 127
    terminated = []

    def terminate(*_: object) -> None:
        terminated.append(True)
        child.terminate()

    signal.signal(signal.SIGTERM, terminate)
    # Launchers signal the whole process group, so the child gets these by itself.
    for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    _relay(child)
    status = child.wait()
    return None if terminated else status


def main() -> int:
    dying_with_parent(signal.SIGKILL)()
    _prepare_environment()
    with suppress(BrokenPipeError):
        status = _run(list(map(_restore, sys.argv[1:])))
        if status is not None:
            _report(EXIT, str(status).encode())
            return status if status >= 0 else 128 - status
    return 128 + signal.SIGTERM


if __name__ == "__main__":
    sys.exit(main())
