"""What happens to the job when the process exits, finalizes MPI or forks."""

import atexit
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ringcoll._errors import RingError
from ringcoll._health.exits import reason_for, stop_rings
from ringcoll._health.life import open_rings
from ringcoll._health.monitor import closed_rings, free_closed_rings
from ringcoll._runtime.clock import awake_seconds
from ringcoll._runtime.forks import exit_without_finalizing, flush_output
from ringcoll._runtime.future import report_unread_futures
from ringcoll._runtime.launcher import note_fork
from ringcoll._runtime.leak import keep_forever
from ringcoll._transport.mpi.library import on_start, running_mpi, world_of
from ringcoll._transport.mpi.name_service import NameService, departure_topic

# Time for the others to hear the news and print their errors, before a launcher ends them.
_LINGER_SECONDS = 1.0
# For a program that caught a timeout: time for the late rank to turn up and exit after all.
_LATE_RANK_SECONDS = 10.0
# A rank that another has brought down lets that one's exit status reach the launcher first.
_VICTIM_SECONDS = 0.5
_ABORT_SECONDS = 2

_forked = False
# Meetings that some rank never came to. It may never come to MPI_Finalize either.
timed_out: set[object] = set()
before_leaving: list[Callable[[str], None]] = []  # each is given the reason
after_leaving: list[Callable[[bool], None]] = []  # each is told whether it may wait for all ranks


@cache
def notice_finalize() -> None:
    """MPI_Finalize begins by deleting the attributes of COMM_SELF, while MPI still works."""

    mpi: Any = running_mpi()

    def finalizing(*_: object) -> None:
        if not _forked and not _leave(mpi, "finalized MPI", None):
            report_unread_futures()
            flush_output()
            world_of(mpi).Abort(1)

    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=finalizing), None)


def _at_exit() -> None:
    mpi = running_mpi()
    error = getattr(sys, "last_value", None)
    if mpi and not _leave(mpi, reason_for(error), error):
        from mpi4py.run import set_abort_status

        set_abort_status(1)


def _leave(mpi: Any, reason: str, error: BaseException | None) -> bool:
    """Tell the other ranks. False if MPI_Finalize would wait for ever on a rank that is silent."""
    while before_leaving:
        before_leaving.pop()(reason)
    world, names = world_of(mpi), NameService(mpi)
    all_will_hear = any(ring.size == world.Get_size() for ring in list(open_rings.values()))
    stop_rings(reason, error)
    publish = partial(names.publish, departure_topic(world.Get_rank()), reason)
    # After a timeout this host may be cut off, and the name service would then never answer.
    may_be_cut_off = any(
        ring.life.broken and ring.life.broken.timed_out for ring in closed_rings.copy()
    )
    if not may_be_cut_off:
        publish()
    grace = _LINGER_SECONDS if error else _LATE_RANK_SECONDS
    safe = _linger_on_rings(grace, spare_others=not error)
    if may_be_cut_off and safe:
        publish()
    free_closed_rings(len(closed_rings))
    keep_forever(closed_rings)  # with their unfinished requests
    if timed_out and safe:
        safe = _linger_on_names(names, world.Get_size(), grace)
    elif safe and not all_will_hear:
        _linger_on_names(names, world.Get_size(), _LINGER_SECONDS)
    if isinstance(error, RingError):
        time.sleep(_VICTIM_SECONDS)
    if not safe:
        print("ringcoll: aborting the job, because a rank is still silent", file=sys.stderr)
        # MPI_Abort waits for the launcher, which may be on the far side of a broken network.
        signal.alarm(_ABORT_SECONDS)
    while after_leaving:
        after_leaving.pop()(safe)
    return safe


def _linger_on_rings(grace: float, spare_others: bool) -> bool:
    """Wait a while for the others to leave too. False if one that timed out has still not."""
    start = awake_seconds()
    while waiting := [monitor for monitor in list(closed_rings) if not monitor.is_quiet()]:
        timeouts = [
            (set(monitor.present()), set(monitor.life.broken.ranks))
            for monitor in waiting
            if monitor.life.broken and monitor.life.broken.timed_out
        ]
        silent = any(present & blamed for present, blamed in timeouts)
        # An abort must not cut short a rank that is dealing with the error.
        spare = silent and spare_others and any(present - blamed for present, blamed in timeouts)
        if not spare and awake_seconds() - start > (grace if silent else _LINGER_SECONDS):
            return not silent
        time.sleep(0.002)
    return True


def _linger_on_names(names: NameService, ranks: int, seconds: float) -> bool:
    """Whether all ranks have left within `seconds`."""
    deadline, rank = awake_seconds() + seconds, 0
    while names.available and rank < ranks and awake_seconds() < deadline:
        if names.look_up(departure_topic(rank)):
            rank += 1
        else:
            time.sleep(0.02)
    return rank == ranks


def _after_fork_in_child() -> None:
    """The child shares the rank's connections, so it must neither use MPI nor finalize it."""
    global _forked
    if _forked or not running_mpi():
        return
    _forked = True
    note_fork()
    exit_without_finalizing()


# On import, because a rank may leave before its first call.
atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork_in_child)
on_start.append(notice_finalize)
if running_mpi():
    notice_finalize()
