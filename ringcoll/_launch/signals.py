"""Brings each signal that the launcher receives to each rank, once.

No mpiexec does that: Open MPI's kills the job just after SIGTERM, and Hydra dies of SIGUSR2. So
mpiexec runs with these signals blocked, and the launcher signals the ranks' process groups itself.
"""

import math
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ringcoll._launch.job import Starter
from ringcoll._launch.kill import RankProcesses, kill_here, words_for
from ringcoll._launch.processes import FORWARDED, this_host

# Slurm signals every process. Ranks get this long to report that they have had the signal already.
_FORWARD_AFTER_SECONDS = 0.5
# Copies this close are one signal: `timeout` signals its child, and then its whole group.
_COPY_SECONDS = 0.1
_KILL_JOB_SECONDS = 3


@contextmanager
def catching() -> Iterator[list[int]]:
    """The signals received so far. But for SIGINT and SIGTERM, a caller's own handlers stay."""
    received: list[int] = []
    last: dict[int, float] = {}

    def note(number: int, _: object) -> None:
        if time.monotonic() - last.get(number, -math.inf) > _COPY_SECONDS:
            last[number] = time.monotonic()
            received.append(number)

    previous = {
        number: signal.signal(number, note)
        for number in FORWARDED
        if threading.current_thread() is threading.main_thread()
        # Nor is a signal caught that is being ignored, as under nohup.
        if number in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(number) == signal.SIG_DFL
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Forwarder:
    """Times are on the supervisor's clock."""

    def __init__(self, starter: Starter) -> None:
        self.groups: dict[int, RankProcesses] = {}  # of the ranks that are running
        self.waiting: list[tuple[int, float]] = []  # signals, and when they were received
        self._starter = starter
        self._kill_jobs: list[tuple[int, subprocess.Popen[bytes]]] = []
        # By rank and signal: reports to expect for what was sent, and the time of the last other.
        self._sent: Counter[tuple[int, int]] = Counter()
        self._direct: dict[tuple[int, int], float] = {}

    def note_report(self, rank: int, number: int, now: float) -> None:
        if self._sent[rank, number]:
            self._sent[rank, number] -= 1
        else:
            self._direct[rank, number] = now

    def forward_due(self, now: float) -> list[int]:
        """Returns the signals that were due."""
        due = []
        while self.waiting and now - self.waiting[0][1] >= _FORWARD_AFTER_SECONDS:
            number, received = self.waiting.pop(0)
            missed = {
                rank: group
                for rank, group in self.groups.items()
                if self._direct.pop((rank, number), -math.inf) < received - _FORWARD_AFTER_SECONDS
            }
            self.send(number, missed)
            due.append(number)
        return due

    def send(self, number: int, groups: dict[int, RankProcesses]) -> None:
        self._sent.update((rank, number) for rank in groups)
        kill_here(number, groups.values())
        if elsewhere := {r: group for r, group in groups.items() if group.host != this_host()}:
            job = self._starter.start(
                "kill",
                words_for(number, elsewhere),
                {},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
            self._kill_jobs.append((number, job))

    def undelivered(self) -> list[int]:
        """The signals that have failed to reach another host since the last call."""
        ended = [(number, job) for number, job in self._kill_jobs if job.poll() is not None]
        self._kill_jobs = [entry for entry in self._kill_jobs if entry not in ended]
        return [number for number, job in ended if job.returncode and number in FORWARDED]

    def close(self) -> None:
        deadline = time.monotonic() + _KILL_JOB_SECONDS
        for _, job in self._kill_jobs:
            with suppress(subprocess.TimeoutExpired):
                job.wait(deadline - time.monotonic())  # if killed, it leaves its temporary files
            job.kill()
            job.wait()
