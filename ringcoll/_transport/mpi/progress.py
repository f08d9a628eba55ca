"""Keeps the program's own messages moving while a rank waits: MPI moves them only when called."""

import ctypes
import os
from collections.abc import Callable
from functools import cache, partial
from time import monotonic, sleep  # by name, so that a test's mock of it stays out

from ringcoll._transport.matching import match_receives
from ringcoll._transport.mpi.library import load_mpi, program_uses_mpi, world_of

# Of a pause, spent polling afterwards: one poll moves only one step of a message.
_POLLING_SHARE = 0.01


@cache
def _probes() -> tuple[tuple[int, int, int, int], Callable[[], bool]]:
    """A call of MPI_Iprobe, for C and for Python. It takes no message, and seldom finds one."""
    mpi = load_mpi()
    world = world_of(mpi)
    source, tag = world.Get_rank(), world.Get_attr(mpi.TAG_UB)
    function = ctypes.cast(ctypes.CDLL(mpi.__file__).MPI_Iprobe, ctypes.c_void_p).value
    return (function or 0, world.handle, source, tag), partial(world.Iprobe, source, tag)


class MpiProgress:
    def __init__(self, crowded: bool) -> None:
        # MPI cannot wake a sleeper, and its own collectives never sleep. But among crowded ranks,
        # one that polls may hold the core of the rank that it waits for.
        self._may_sleep = crowded or not program_uses_mpi()
        self.crowded = crowded
        self.probe, self._poll = _probes()

    def pause(self, seconds: float) -> None:
        if seconds:
            match_receives()
        if seconds and self._may_sleep:
            sleep(seconds)
        else:
            os.sched_yield()
        end = monotonic() + seconds * _POLLING_SHARE
        self._poll()
        while monotonic() < end:
            self._poll()
