"""The user's communicators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

from ringcoll._transport.mpi.library import load_mpi, world_of

if TYPE_CHECKING:
    from mpi4py import MPI


def intracomm(comm: object) -> MPI.Intracomm:
    """None stands for the world."""
    mpi = load_mpi()
    if isinstance(comm, mpi.Comm) and not comm:
        raise ValueError("comm is MPI.COMM_NULL: it has been freed, or this rank is not in it")
    if comm is not None and (not isinstance(comm, mpi.Comm) or comm.Is_inter()):
        raise TypeError(f"comm must be an mpi4py intracommunicator or a Ring, not {comm!r}")
    return world_of(mpi) if comm is None else mpi.Intracomm(comm)  # type: ignore[no-any-return]


def when_freed(comm: MPI.Intracomm, action: Callable[[], None]) -> None:
    comm.Set_attr(_key(), action)


@cache
def _key() -> Any:
    """MPI deletes a communicator's attributes when it is freed."""
    return load_mpi().Comm.Create_keyval(delete_fn=lambda comm, key, action: action())


@contextmanager
def comm_of_members(parent: MPI.Intracomm, members: list[int]) -> Iterator[MPI.Intracomm]:
    group = parent.Get_group()
    subgroup = group.Incl(members)
    comm = parent.Create_group(subgroup)
    try:
        yield comm
    finally:
        for handle in (comm, subgroup, group):
            handle.Free()
