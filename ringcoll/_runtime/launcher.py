"""What the launcher's environment says of this process: a rank, or only a rank's helper."""

import os
import re
import sys
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

HELPER = (
    "this process is a fork or helper of a rank, such as a pool's or a DataLoader's worker, "
    "and only the rank itself can use MPI"
)

# By the variable for the size. The innermost launcher is first: mpiexec may run in a Slurm step.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": ("OMPI_COMM_WORLD_RANK", "Open MPI's mpirun"),
    "PMI_SIZE": ("PMI_RANK", "a PMI launcher (MPICH's or Intel MPI's mpiexec, or srun)"),
    "SLURM_STEP_NUM_TASKS": ("SLURM_PROCID", "srun"),
}
# A rank sets this for the processes that it starts, which inherit its launcher's variables too.
_PARENT = "_RINGCOLL_PARENT"
_STARTS_HELPER = re.compile(r"(import sys; )?from multiprocessing\.(spawn|forkserver) import")

_forked_from: tuple[int, int] | None = None
_own_place: tuple[int, int] | None = None


class Launched(NamedTuple):
    rank: int
    size: int
    variable: str  # the one that gives the size
    launcher: str


def launched() -> Launched | None:
    for variable, (rank, launcher) in _LAUNCHERS.items():
        if (size := os.environ.get(variable, "")).isdecimal():
            return Launched(int(os.environ.get(rank, 0)), int(size), variable, launcher)
    return None


def under_hydra() -> bool:
    """Whether MPICH's or Intel MPI's mpiexec started this process."""
    return "HYDI_CONTROL_FD" in os.environ or "HYDRA_BSTRAP_LAUNCHER" in os.environ


@cache
def world_name() -> str | None:
    """What the launcher calls this COMM_WORLD, among those that the job has spawned. None if it
    does not say, or may have no name service."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return f"{zlib.crc32(os.environb.get(b'PMIX_NAMESPACE', b'')):x}"
    if not under_hydra():
        return None
    if os.environ.get("PMI_SPAWNED", "0") == "0":
        return "first"
    with suppress(OSError, ValueError):  # it tells only its proxy, the rank's parent
        words = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")
        return words[words.index(b"--pgid") + 1].decode()
    return None


def torch_world_size() -> int:
    """How many ranks torch, or a launcher of its kind, takes this job to have."""
    dist: Any = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    # An MPI launcher's rank may have inherited these from an outer job.
    is_own = "TORCHELASTIC_RUN_ID" in os.environ or not (
        "OMPI_COMM_WORLD_SIZE" in os.environ or under_hydra()
    )
    size = os.environ.get("WORLD_SIZE", "")
    has_rank = "RANK" in os.environ or "LOCAL_RANK" in os.environ
    return int(size) if is_own and has_rank and size.isdecimal() else 1


def claim_rank(rank: int, size: int) -> None:
    """This process has started MPI, so those that it starts are helpers."""
    global _own_place
    _own_place = rank, size
    if launched():
        os.environ[_PARENT] = f"{_launch_digest()} {rank} {size}"


def note_fork() -> None:
    """This process is a fork of one that has started MPI."""
    global _forked_from
    place = launched()
    _forked_from = _own_place or (place[:2] if place else (0, 1))


def parent_place() -> tuple[int, int] | None:
    """In a helper process, the rank and size of the rank that it belongs to."""
    if _forked_from or _own_place:
        return _forked_from
    if not (place := launched()):
        return None
    digest, *parent = os.environ.get(_PARENT, "").split(" ")
    if digest == _launch_digest():  # or else a rank has launched a job of its own
        return int(parent[0]), int(parent[1])
    return place[:2] if _in_multiprocessing_child() and "mpi4py.MPI" not in sys.modules else None


def _launch_digest() -> str:
    prefixes = ("PMI_", "PMIX_NAMESPACE", "HYDI_", "OMPI_COMM_WORLD_", "SLURM_STEP_ID")
    variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
    return str(zlib.crc32(ascii(variables).encode()))


def _in_multiprocessing_child() -> bool:
    """A spawned child imports the script before it learns of its parent."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and (
        multiprocessing.parent_process() is not None
        or any(map(_STARTS_HELPER.match, sys.orig_argv))
    )
