"""What happens to the rings when the process exits or forks. mpi/departures.py adds MPI's part."""

import atexit
import os
import sys
import threading
from functools import cache

from ringcoll._errors import summarize
from ringcoll._health.life import open_rings
from ringcoll._health.monitor import closed_rings
from ringcoll._runtime.callbacks import callback_thread
from ringcoll._runtime.future import report_unread_futures
from ringcoll._runtime.leak import keep_forever

_CALLBACK_SECONDS = 5.0


def reason_for(error: BaseException | None) -> str:
    return f"raised {summarize(error)}" if error else "exited"


def stop_rings(reason: str, error: BaseException | None) -> None:
    """With no error, the calls that were submitted finish first."""
    for ring in list(open_rings.values()) if not error else ():
        ring.drain()
    callback_thread.drain(0 if error else _CALLBACK_SECONDS)
    for ring in list(open_rings.values()):
        ring.stop(reason)


def notice_multiprocessing_exit() -> None:
    """multiprocessing catches a child's exception, and ends a forked child with `os._exit`."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process():
        _finalize_last(os.getpid())


@cache
def _finalize_last(pid: int) -> None:
    from multiprocessing.util import Finalize

    Finalize(None, _at_end_of_target, exitpriority=-100)


def _at_end_of_target() -> None:
    if (error := sys.exception()) and not isinstance(error, SystemExit):
        stop_rings(reason_for(error), error)
    elif sys.modules["multiprocessing"].get_start_method(allow_none=True) != "spawn":
        # multiprocessing does this next. The threads may still be saving a checkpoint.
        threading._shutdown()  # type: ignore[attr-defined]
        _at_exit()


def _at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if open_rings:
        stop_rings(reason_for(error), error)
    report_unread_futures()


def _after_fork_in_child() -> None:
    """The child may make rings of its own, and must leave the parent's alone."""
    for ring in list(open_rings.values()):
        ring.inherit()
    keep_forever(list(closed_rings))
    closed_rings.clear()


atexit.register(_at_exit)
os.register_at_fork(after_in_child=_after_fork_in_child)
