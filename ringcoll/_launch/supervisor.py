"""Runs mpiexec, and sees to it that the job ends when a rank fails or the user interrupts."""

import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from ringcoll._errors import name_ranks
from ringcoll._launch.output import Output
from ringcoll._launch.rank import dying_with_parent

# Launchers usually end the job themselves. Hydra does not if the rank had yet to start MPI, and
# Open MPI's sometimes hangs in the attempt.
_TERMINATE_AFTER_SECONDS, _KILL_AFTER_SECONDS = 2.0, 3.5


def supervise(
    command: list[str], environment: Mapping[str, str], output: Output, warn_after: float
) -> int:
    """The status of the first rank that failed, else mpiexec's."""
    sys.stdout.flush()
    with (
        subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            preexec_fn=dying_with_parent(signal.SIGTERM),
        ) as mpiexec,
        _forwarding_signals(mpiexec) as signals,
    ):
        try:
            _follow(mpiexec, output, signals, warn_after)
            output.finish()
        except BaseException:
            mpiexec.terminate()
            raise
    for path in output.litter:
        with suppress(OSError):
            os.unlink(path)
    if signals:
        return 128 + signals[0]
    for rank, status in output.statuses.items():
        if status:
            how = f"exited with status {status}"
            if status < 0:
                how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
            _say(f"rank {rank} failed first: it {how}")
            return _as_exit_status(status)
    return _as_exit_status(mpiexec.returncode)


def _follow(
    mpiexec: subprocess.Popen[bytes], output: Output, signals: list[int], warn_after: float
) -> None:
    assert mpiexec.stdout
    pipes = [mpiexec.stdout.fileno()]
    failed_at = first_exit_at = math.inf
    steps = [(_TERMINATE_AFTER_SECONDS, mpiexec.terminate), (_KILL_AFTER_SECONDS, mpiexec.kill)]
    while True:
        ended = mpiexec.poll() is not None
        if select.select(pipes, [], [], 0 if ended else 0.1 if pipes else 0.005)[0]:
            data = os.read(pipes[0], 1 << 16)
            output.feed(data)
            pipes = pipes if data else []
        elif ended:
            return
        now = time.monotonic()
        if signals or any(output.statuses.values()):
            failed_at = min(failed_at, now)
        if steps and now - failed_at > steps[0][0]:
            steps.pop(0)[1]()
        if output.statuses:
            first_exit_at = min(first_exit_at, now)
        if now - first_exit_at > warn_after:
            _say(
                f"{name_ranks(output.statuses)} ended, and {warn_after:g} s later others have not. "
                "If a rank ends without starting MPI, those that start it wait for ever"
            )
            warn_after = math.inf


@contextmanager
def _forwarding_signals(mpiexec: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _: object) -> None:
        received.append(number)
        mpiexec.send_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM)
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, forward) for number in numbers if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _as_exit_status(status: int) -> int:
    return status if status >= 0 else 128 - status


def _say(text: str) -> None:
    print(f"ringcoll: {text}", file=sys.stderr, flush=True)
