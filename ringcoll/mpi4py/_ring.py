"""How a communicator's method reaches its ring."""

import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any

from ringcoll._front import Collective, Function, MpiLabel, attachment_of, core_of

mpi: Any = sys.modules["mpi4py.MPI"]
OTHER_OP = "an op that is not one of MPI's arithmetic, bitwise or logical ones"


class Form(IntEnum):
    """What a rank passes. If the ranks disagree on anything but buffers, the call is MPI's."""

    BUFFER = 0
    DECLINED = 1
    NUMBER = 2
    NUMPY_SCALAR = 3
    ARRAY = 4
    FORTRAN_ARRAY = 5
    PICKLE = 6


class ForMpi(Exception):
    """Why this rank's arguments cannot go by the ring."""


def stand_in(name: str, collective: Collective, form: Form = Form.BUFFER, op: int = 0) -> Function:
    """Ranks with different ops, numbered from 1, get an error whatever their forms."""
    return Function(MpiLabel(name), collective, form=op << 4 | form)


def barrier_for(name: str, form: Form = Form.DECLINED) -> Function:
    """A call with no data. With it, a rank tells the others that it declines."""
    return Function(MpiLabel(name), Collective.ALLREDUCE, grouped=True, form=int(form))


def connect(comm: Any, label: str) -> Callable[..., Any] | None:
    """The ring's `call`, or None if the communicator is to have no ring."""
    if not comm or hasattr(comm._ringcoll, "is_ending") or (size := comm.Get_size()) == 1:
        return None
    comm._ringcoll_place = comm.Get_rank(), size
    comm._ringcoll = attachment_of(comm, label)
    return core_of(comm, label).call
