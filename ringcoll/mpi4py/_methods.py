"""The carried methods, in C where that has them."""

import inspect
from functools import cache, wraps
from typing import Any

import numpy as np

from ringcoll._front import native
from ringcoll.mpi4py._buffers import DTYPES
from ringcoll.mpi4py._collectives import COUNTING, METHODS, OPS
from ringcoll.mpi4py._object_lists import allgather, alltoall
from ringcoll.mpi4py._object_sums import allreduce, why_declined
from ringcoll.mpi4py._originals import by_mpi
from ringcoll.mpi4py._ring import ForMpi, barrier_for, mpi


@cache
def load_methods() -> dict[str, Any]:
    methods = {str(name): method.in_python() for name, method in METHODS.items()}
    methods |= _in_c(methods) if native else {}
    methods["barrier"] = methods["Barrier"]
    for method in (allreduce, allgather, alltoall):
        methods[method.__name__] = wraps(getattr(mpi.Comm, method.__name__))(method)
    return methods


def _in_c(twins: dict[str, Any]) -> dict[str, Any]:
    dtypes = {key: (dtype, dtype.itemsize) for key, dtype in DTYPES.items()}
    every = list(map(np.dtype, np.typecodes["All"]))
    ops = {
        handle: (op, sum({1 << dtype.num for dtype in every if dtype.kind in kinds}))
        for handle, (op, kinds) in OPS.items()
    }
    rows = {}
    for name, (function, read, options) in METHODS.items():
        _, *parameters = inspect.signature(read).parameters
        ways = function, barrier_for(name), twins[name], by_mpi[name]
        rows[str(name)] = *ways, tuple(parameters), options, twins[name].__doc__ or ""
    return native.mpi4py_methods(
        (
            mpi.IN_PLACE,
            mpi.buffer,
            mpi.Datatype,
            dtypes,
            mpi.Op,
            ops,
            ops[mpi.SUM.handle],
            COUNTING,
            (),
        ),
        ("_ringcoll", "_ringcoll_place", "call", "handle"),
        rows,
    )


def explain(name: str, comm: Any, /, *args: Any, **kwargs: Any) -> tuple[int | None, str]:
    """For a report: the bytes that a call sent, if they are known, and why it would go to MPI."""
    if comm.size == 1:
        return None, "a communicator of one rank"
    if name.islower():
        own = why_declined(*args, **kwargs) if name == "allreduce" else None
        return None, own or "a huge int, or types, shapes or orders that differ between ranks"
    try:
        x = METHODS[name].read(comm, *args, **kwargs).x
    except ForMpi as reason:
        return None, str(reason)
    return getattr(x, "nbytes", 0), "another rank's arguments"
