"""Loading MPI. Importing mpi4py.MPI starts it, so that waits until it is needed."""

from functools import cache
from typing import Any

from ringcoll._errors import RingError


@cache
def _import_mpi() -> Any:
    from mpi4py import MPI

    return MPI


def load_mpi() -> Any:
    """The mpi4py.MPI module, ready for use."""
    mpi = _import_mpi()
    if mpi.Is_finalized():
        raise RingError("MPI has been finalized")
    return mpi


def library_name() -> str:
    """Such as 'MPICH 5.0.2'. It may be asked before MPI has started."""
    name, version = _import_mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"
