"""Follows a job, and sees to it that it ends when a rank fails or the user insists."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from ringcoll._errors import name_ranks
from ringcoll._launch.frames import EXIT, EXITING, MPICH_FILE, SHM_FILE, SIGNAL, START, Frame
from ringcoll._launch.job import Job, Starter
from ringcoll._launch.kill import RankProcesses, kill_here
from ringcoll._launch.outcome import ExitStatuses
from ringcoll._launch.output import Output
from ringcoll._launch.processes import exit_status
from ringcoll._launch.runner import RELEASE
from ringcoll._launch.signals import Forwarder, catching
from ringcoll._runtime.clock import awake_seconds

# After a failure, for the others to fail by themselves and say why, before they get SIGTERM.
_STOP_AFTER_SECONDS = 1.0
_EXPLAIN_AFTER_SECONDS = 3.0  # from the signal: most jobs have ended by then
_REACH_SECONDS = 15.0  # a rank that has not had its SIGTERM by then is not waited for
# Launchers usually end the job themselves. Hydra does not if the rank had yet to start MPI, and
# Open MPI's sometimes hangs in the attempt.
_TERMINATE_AFTER_SECONDS, _KILL_AFTER_SECONDS = 2.0, 3.5
_REPORT_SECONDS = 1.5  # for a signal to reach the ranks, and for news of what it did
_TICK_SECONDS = 0.05
_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


class Patience(NamedTuple):
    """In seconds."""

    warn_after: float  # from the first rank's end
    grace: float  # from a signal, for the others to save once a rank has failed


class Ending(NamedTuple):
    status: int  # of the first rank that failed, else mpiexec's
    first_failed: int | None
    statuses: dict[int, int]  # of the ranks that reported one; negative for a signal
    interrupted: bool  # by a signal to the launcher, or by the loss of its output


def supervise(
    starter: Starter,
    program: list[str],
    output: Output,
    patience: Patience,
    must_end: Callable[[], bool],
) -> Ending:
    # The output closes last, so that a signal can end a launcher that only waits for a reader.
    with (
        closing(output),
        closing(starter),
        catching() as received,
        closing(Forwarder(starter)) as forwarder,
        closing(Job(starter, program)) as job,
    ):
        supervisor = _Supervisor(job, starter.ranks, forwarder, received, output, patience)
        ending = supervisor.run(must_end)
    error = output.error
    if error and not isinstance(error, BrokenPipeError):
        with suppress(OSError):
            print(f"ringcoll: output was lost: {error}", file=sys.stderr)
    status = ending.status or (_status_for(error) if error and not received else 0)
    return ending._replace(status=status, interrupted=ending.interrupted or bool(error))


def _status_for(error: OSError) -> int:
    return exit_status(-signal.SIGPIPE) if isinstance(error, BrokenPipeError) else 1


class _Supervisor:
    def __init__(
        self,
        job: Job,
        ranks: int,
        forwarder: Forwarder,
        received: list[int],
        output: Output,
        patience: Patience,
    ) -> None:
        self._job, self._ranks, self._output = job, ranks, output
        self._warn_after, self._grace = patience
        self._forwarder, self._received, self._signals_seen = forwarder, received, 0
        self._outcome = ExitStatuses()
        self._shm_files: set[bytes] = set()
        self._now = awake_seconds()
        self._first_exit_at = self._ending_since = math.inf
        self._signalled_at = self._stop_at = math.inf
        self._has_failed = self._has_explained = False
        self._wrappers: dict[int, RankProcesses] = {}  # which may outlast their ranks
        self._ended: set[int] = set()  # ranks whose program has, though MPI may still hold them
        self._stopped: set[int] = set()
        # The ranks wait for a slow reader, but not while their reports matter.
        self._read_until = 0.0
        self._own_status: int | None = None  # where the launcher has its own reason to end the job
        self._steps = [
            (_TERMINATE_AFTER_SECONDS, self._terminate),
            (_KILL_AFTER_SECONDS, self._kill),
        ]

    def run(self, must_end: Callable[[], bool]) -> Ending:
        while not self._job.over:
            self._read()
            self._now = awake_seconds()
            self._pass_on_signals()
            if must_end():
                self._begin_ending()
            self._end_if_due()
            self._explain_if_due()
            self._warn_if_due()
        for path in self._shm_files:
            with suppress(OSError):
                os.unlink(path)
        self._output.flush()
        status, failure = self._status(), self._outcome.first_failure(self._received)
        interrupted = any(
            number in _ENDING_SIGNALS or status == exit_status(-number) for number in self._received
        )
        return Ending(
            status, failure.rank if failure else None, self._outcome.statuses, interrupted
        )

    def _read(self) -> None:
        if self._output.backed_up and self._now > self._read_until:
            time.sleep(_TICK_SECONDS)
            return
        start = time.monotonic()
        pipes = self._job.wait(_TICK_SECONDS)
        # A line is late only by the time in which there was nothing to read.
        idle = min(time.monotonic() - start, _TICK_SECONDS)
        for frames, text in map(self._job.read, pipes):
            for frame in frames:
                self._take(frame)
            self._output.add_from_mpiexec(text)
        self._output.advance(idle)

    def _take(self, frame: Frame) -> None:
        rank, kind, payload = frame
        if kind == START:
            group, host = payload.decode().split()
            self._forwarder.groups[rank] = self._wrappers[rank] = RankProcesses(int(group), host)
        elif kind == SIGNAL:
            self._outcome.signals[rank].add(int(payload))
            self._forwarder.note_report(rank, int(payload), self._now)
            self._signalled_at = self._now
        elif kind == EXITING:
            status, aborts = map(int, payload.split())
            if self._ending_since > self._now:
                self._outcome.announce(rank, status)
            self._note_end(rank, status, bool(aborts))
        elif kind == EXIT:
            self._outcome.statuses[rank] = int(payload)
            self._forwarder.groups.pop(rank, None)
            self._first_exit_at = min(self._first_exit_at, self._now)
            self._note_end(rank, int(payload), self._outcome.stops_the_others(rank))
        elif kind == SHM_FILE:
            self._shm_files.update(MPICH_FILE.findall(payload))
        else:
            self._output.add(rank, kind, payload)

    def _note_end(self, rank: int, status: int, stops_the_others: bool) -> None:
        self._ended.add(rank)
        self._has_failed |= bool(status)
        # A signal long ago, such as one that asked for a checkpoint, is not why this rank failed.
        stops_the_others |= bool(status) and self._now - self._signalled_at > self._grace
        if stops_the_others and self._stop_at == math.inf:
            self._stop_at = self._signalled_at = self._now + _STOP_AFTER_SECONDS * (status > 0)
            self._read_until = math.inf

    def _pass_on_signals(self) -> None:
        while self._signals_seen < len(self._received):
            *earlier, number = self._received[: self._signals_seen + 1]
            self._signals_seen += 1
            self._read_until = max(self._read_until, self._now + _REPORT_SECONDS)
            if number == signal.SIGINT and number in earlier:
                kill_here(signal.SIGKILL, self._forwarder.groups.values())
                self._begin_ending(exit_status(-number))
                continue
            if number == signal.SIGINT:
                self._output.say("interrupting the ranks; press Ctrl-C again to kill them")
            self._forwarder.waiting.append((number, self._now))
        for number in self._forwarder.forward_due(self._now):
            # A rank that has yet to start has no handler, so the signal would have ended it.
            if len(self._forwarder.groups) + len(self._outcome.statuses) < self._ranks:
                self._begin_ending(exit_status(-number))
        for number in self._forwarder.undelivered():
            self._output.say(f"{signal.Signals(number).name} did not reach all the other hosts")

    def _begin_ending(self, own_status: int | None = None) -> None:
        if self._ending_since > self._now:
            self._ending_since, self._own_status = self._now, own_status
            self._read_until = math.inf
            if self._job.mpiexec.poll() is None:
                self._forwarder.send(RELEASE, self._wrappers)

    def _end_if_due(self) -> None:
        # A signal may end the reader too, as Ctrl-C does `tee`, while the ranks go on to save.
        if self._output.error and not self._received:
            self._begin_ending(_status_for(self._output.error))
        if self._job.mpiexec.poll() is not None:
            self._begin_ending()
        if self._stop_at <= self._now < self._ending_since:
            self._stop_the_others()
        if self._has_failed and not self._some_may_be_saving():
            self._begin_ending()
        if self._steps and self._now - self._ending_since > self._steps[0][0]:
            self._steps.pop(0)[1]()

    def _stop_the_others(self) -> None:
        """Each gets SIGTERM once, whoever sends it."""
        groups = {
            rank: group
            for rank, group in self._forwarder.groups.items()
            if rank not in self._ended and rank not in self._stopped
            if signal.SIGTERM not in (*self._received, *self._outcome.signals[rank])
        }
        self._stopped.update(groups)
        self._forwarder.send(signal.SIGTERM, groups)

    def _some_may_be_saving(self) -> bool:
        return self._now - self._signalled_at <= self._grace and any(
            self._outcome.signals[rank] or self._now - self._stop_at < _REACH_SECONDS
            for rank in range(self._ranks)
            if rank not in self._ended
        )

    def _terminate(self) -> None:
        self._forwarder.send(signal.SIGTERM, self._forwarder.groups)

    def _kill(self) -> None:
        kill_here(signal.SIGKILL, self._forwarder.groups.values())
        self._job.mpiexec.kill()  # its daemons on other hosts then kill their ranks

    def _explain_if_due(self) -> None:
        """A Python handler cannot run while its rank is in MPI, so this wait may be long."""
        is_waiting = self._has_failed and self._ending_since > self._now and not self._has_explained
        if is_waiting and self._now - self._signalled_at > _EXPLAIN_AFTER_SECONDS:
            self._has_explained = True
            limit = f"up to {self._grace:g} s" if self._grace < math.inf else "with no limit"
            others = name_ranks(set(range(self._ranks)) - self._ended)
            self._output.say(
                f"a rank has failed; waiting {limit} for {others} to save and end (RINGCOLL_GRACE)"
            )

    def _warn_if_due(self) -> None:
        if self._now - self._first_exit_at > self._warn_after:
            self._output.say(
                f"{name_ranks(self._outcome.statuses)} ended, and {self._warn_after:g} s later "
                "others have not. If a rank ends without starting MPI, those that start it wait "
                "for ever"
            )
            self._warn_after = math.inf

    def _status(self) -> int:
        if self._own_status is not None:
            return self._own_status
        if failure := self._outcome.first_failure(self._received):
            self._output.say(str(failure))
            return exit_status(failure.status)
        status = self._job.mpiexec.returncode
        # After an abort no rank reports, and each mpiexec has a status of its own.
        causes = [-number for number in self._received if status and number in _ENDING_SIGNALS]
        return exit_status(causes[0] if causes else status)
