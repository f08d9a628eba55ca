"""The collectives on a user's communicator that give a new ring its private duplicate.

MPI cannot cancel a collective. So they form one sequence for each communicator, which a rank that
gave up takes up again at its next attempt. In each round the ranks trade their attempts' numbers.
When two rounds in a row agree, no rank has given up, and only then do they duplicate: under Open
MPI, a duplication that some rank never joins holds up all later ones.
"""

from __future__ import annotations

import time
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from ringcoll._errors import RESETTING
from ringcoll._health.notices import Broken
from ringcoll._transport.mpi.attempts import Attempt
from ringcoll._transport.mpi.library import load_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

# Asking the launcher whether a rank has given up takes a fifth of this. News of one that arrived
# so shortly before this one could hardly be there yet. Other hosts' clocks never come so near.
_PUNCTUAL_NANOSECONDS = 1_000_000


class _Round:
    def __init__(self, attempt: Attempt) -> None:
        now = time.clock_gettime_ns(time.CLOCK_MONOTONIC)
        self.own = array("q", [attempt.number, attempt.resets, now])
        self.arrivals = self.own * attempt.ranks
        self.request: list[MPI.Request] = []
        self.duplicate: list[tuple[MPI.Intracomm, MPI.Request]] = []


class Meeting:
    def __init__(self) -> None:
        self._rounds: deque[_Round] = deque(maxlen=2)

    def duplicate(
        self, parent: MPI.Intracomm, attempt: Attempt, wait: Callable[[MPI.Request, _Round], None]
    ) -> MPI.Intracomm:
        """`wait` takes each request, and its round."""
        rounds = self._rounds
        if not rounds:
            rounds.append(_Round(attempt))
        while True:
            last = rounds[-1]
            wait(_once(last.request, parent.Iallgather, last.own, last.arrivals), last)
            numbers, resets, times = (last.arrivals[column::3] for column in range(3))
            before = rounds[0].arrivals[::3] if len(rounds) > 1 else [-1] * attempt.ranks
            arrived = {rank: n for rank, n in enumerate(numbers) if n != before[rank]}
            is_own = last.own[0] == attempt.number
            if not arrived and min(resets) == max(resets):
                if is_own:
                    attempt.meet(dict(enumerate(numbers)))
                comm, request = _once(last.duplicate, _duplicator(), parent)
                wait(request, last)
                if is_own:
                    return comm  # type: ignore[no-any-return]
            elif is_own and not attempt.resets:  # a reset outwaits the others' earlier attempts
                if not arrived:
                    reasons = {rank: RESETTING for rank, flag in enumerate(resets) if flag}
                    raise Broken.by_leaving(reasons).error(attempt.activity().label)
                attempt.pair(arrived, max(times) - min(times) > _PUNCTUAL_NANOSECONDS)
            rounds.append(_Round(attempt))

    def start(self, parent: MPI.Intracomm, attempt: Attempt) -> None:
        """Start the attempt's first round, and wait for nothing."""

        def stop(request: MPI.Request, waiting: _Round) -> None:
            if waiting.own[0] == attempt.number or not request.Test():
                raise BlockingIOError

        with suppress(BlockingIOError):
            self.duplicate(parent, attempt, stop)


def meeting_on(parent: MPI.Intracomm) -> Meeting:
    if not (meeting := parent.Get_attr(_key())):
        parent.Set_attr(_key(), meeting := Meeting())
    return meeting  # type: ignore[return-value]


@cache
def _key() -> Any:
    return load_mpi().Comm.Create_keyval()


@cache
def _duplicator() -> Any:
    mpi = load_mpi()
    if mpi.get_vendor()[0] == "Intel MPI":  # whose Idup crashes in several threads at once
        return lambda parent: (parent.Dup(), mpi.Request())
    return mpi.Intracomm.Idup


def _once(started: list[Any], start: Callable[..., Any], *arguments: object) -> Any:
    """Inside `extend`, no signal handler can run and lose the request."""
    if not started:
        started.extend(map(start, *zip(arguments)))
    return started[0]
