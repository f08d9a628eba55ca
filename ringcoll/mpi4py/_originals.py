"""mpi4py's own methods, for a call that goes to MPI after all. A report wraps them."""

import sys
from collections.abc import Callable
from typing import Any

CARRIED = (
    *("Barrier", "Allreduce", "Reduce_scatter_block", "Reduce_scatter"),
    *("Allgather", "Allgatherv", "Alltoall", "Alltoallv"),
    *("barrier", "allreduce", "allgather", "alltoall"),
)
by_mpi: dict[str, Callable[..., Any]] = {}


def keep_originals() -> None:
    by_mpi.update({name: getattr(sys.modules["mpi4py.MPI"].Comm, name) for name in CARRIED})
