"""Keeps the program's own messages moving while a rank waits: MPI moves them only when called."""

import ctypes
from functools import partial
from typing import NamedTuple

from ringcoll._runtime.mpi import load_mpi


class Probe(NamedTuple):
    """A call of MPI_Iprobe, for C to make. It takes no message, and seldom finds one."""

    function: int
    comm: int
    source: int
    tag: int


class Progress:
    def __init__(self) -> None:
        mpi = load_mpi()
        world = mpi.COMM_WORLD
        source, tag = world.Get_rank(), world.Get_attr(mpi.TAG_UB)
        function = ctypes.cast(ctypes.CDLL(mpi.__file__).MPI_Iprobe, ctypes.c_void_p).value
        self.probe = Probe(function or 0, world.handle, source, tag)
        self.poll = partial(world.Iprobe, source, tag)
