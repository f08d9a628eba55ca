"""Where the ranks of a ring with no MPI meet, and whether a job has MPI."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ringcoll._calls.options import integer
from ringcoll._errors import RingError
from ringcoll._extension import native
from ringcoll._runtime.launcher import (
    EXEC_VARIABLE,
    HELPER,
    claim_rank,
    launched,
    parent_place,
    srun_offers_no_mpi,
    torchrun_place,
)
from ringcoll._transport.mpi.library import allows_threads, running_mpi, world_of
from ringcoll._transport.mpi.progress import MpiProgress
from ringcoll._transport.store.boards import read_store
from ringcoll._transport.store.entries import digest
from ringcoll._transport.store.rendezvous import StoreRendezvous

_MOST_RANKS = 100_000
# Together, they tell one start of a torchrun job from all others that are running on its host.
_JOB_VARIABLES = "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"


def in_store(store: object, rank: Any, size: Any) -> StoreRendezvous:
    rank, size = integer(rank, "rank"), integer(size, "size")
    if not 1 <= size <= _MOST_RANKS:
        raise ValueError(f"size must be from 1 to {_MOST_RANKS:,}, not {size}")
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to {size - 1}, not {rank}")
    job = None if parent_place() else torchrun_place() or launched()
    # While it waits, a rank keeps the program's own MPI messages moving.
    progress = MpiProgress if (_running_world_size() or 1) > 1 and allows_threads() else None
    return StoreRendezvous(read_store(store), "ring", rank, size, job[0] if job else rank, progress)


def claim_torchrun_rank() -> tuple[int, int] | None:
    """The rank and size, if torchrun started this process."""
    if place := torchrun_place():
        claim_rank(*place)
    return place


def in_torchrun_job(purpose: str) -> StoreRendezvous:
    """The ranks meet in the folder for temporary files: torchrun's store would need torch."""
    if parent_place() or not (place := claim_torchrun_rank()):
        raise RingError(HELPER)
    rank, size = place
    if (here := os.environ.get("LOCAL_WORLD_SIZE", str(size))) != str(size):
        raise RingError(
            f"torchrun has started {here} of this job's {size} ranks on this host, and between "
            "hosts a ring needs an MPI launcher: write `ringcoll torchrun` in place of `torchrun`"
        )
    topic = digest((purpose, os.geteuid(), *map(os.environ.get, _JOB_VARIABLES)))
    return StoreRendezvous(Path(tempfile.gettempdir()), topic, rank, size, rank)


def is_mpi_world(size: int) -> bool:
    """Whether a group of this many processes is this one's MPI job. It does not start MPI."""
    if parent_place() or torchrun_place():
        return False
    if ranks := _running_world_size():
        return ranks == size
    if EXEC_VARIABLE in os.environ or srun_offers_no_mpi():
        return False
    return place.size == size if (place := launched()) else size == 1 and not native


def _running_world_size() -> int | None:
    mpi = None if parent_place() else running_mpi()
    return int(world_of(mpi).Get_size()) if mpi else None


# On import, or a tool that the rank starts before its first call would join in its place.
if torchrun_place() and not parent_place():
    claim_torchrun_rank()
