"""What the launcher's environment says of this process: a rank, or only a rank's helper."""

import os
import re
import sys
import zlib
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

HELPER = (
    "this process is a fork or helper of a rank, such as a pool's or a DataLoader's worker, "
    "and only the rank itself can use its rings and MPI"
)

# By the variable for the size. The innermost launcher is first: mpiexec may run in a Slurm step.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": ("OMPI_COMM_WORLD_RANK", "Open MPI's mpirun"),
    "PMI_SIZE": ("PMI_RANK", "a PMI launcher (MPICH's or Intel MPI's mpiexec, or srun)"),
    "SLURM_STEP_NUM_TASKS": ("SLURM_PROCID", "srun"),
}
_OF_A_JOB = (
    *("PMI_", "PMIX_NAMESPACE", "HYDI_", "OMPI_COMM_WORLD_"),
    *("SLURM_STEP_ID", "TORCHELASTIC_RUN_ID"),
)
# A rank sets this for the processes that it starts, which inherit its launcher's variables too.
_PARENT = "_RINGCOLL_PARENT"
# `ringcoll exec` sets this. There may be no MPI library, whatever the launcher.
EXEC_VARIABLE = "_RINGCOLL_EXEC"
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
            if launcher == "srun" and in_batch_script():  # which was submitted from a step
                return None
            return Launched(int(os.environ.get(rank, 0)), int(size), variable, launcher)
    return None


def in_batch_script() -> bool:
    """No variable tells. The task's parent has a title such as `slurmstepd: [7.batch]`."""
    with suppress(KeyError, OSError):
        facts = Path("/proc", os.environ["SLURM_TASK_PID"], "stat").read_bytes()
        parent = int(facts.rpartition(b")")[2].split()[1])
        return b".batch]" in Path(f"/proc/{parent}/cmdline").read_bytes()
    return False


def under_hydra() -> bool:
    """Whether MPICH's or Intel MPI's mpiexec started this process."""
    return "MPI_LOCALNRANKS" in os.environ  # Hydra's own variables reach only the first host


def _under_mpiexec() -> bool:
    return "OMPI_COMM_WORLD_SIZE" in os.environ or under_hydra()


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


def srun_offers_no_mpi() -> bool:
    """Whether srun has started a step on one host, with no PMI for MPI to join its ranks by."""
    names = "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK"
    return os.environ.get("SLURM_STEP_NUM_NODES") == "1" and not any(map(os.environ.get, names))


def torchrun_place() -> tuple[int, int] | None:
    """The rank and size, if torchrun is the innermost launcher. `ringcoll torchrun` is MPI's."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    place = launched() if _under_mpiexec() else None
    if place and (place.size > 1 or size == "1"):
        return None
    if size == "1" and not find_spec("ringcoll._native"):  # only MPI can then make a ring
        return None
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else None


def torch_world_size() -> int:
    """How many ranks torch, or a launcher of its kind, takes this job to have."""
    dist: Any = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    # An MPI launcher's rank may have inherited these from an outer job.
    is_own = "TORCHELASTIC_RUN_ID" in os.environ or not _under_mpiexec()
    size = os.environ.get("WORLD_SIZE", "")
    has_rank = "RANK" in os.environ or "LOCAL_RANK" in os.environ
    return int(size) if is_own and has_rank and size.isdecimal() else 1


def claim_rank(rank: int, size: int) -> None:
    """This process has joined its job, so those that it starts are helpers."""
    global _own_place
    if _own_place:
        return
    os.register_at_fork(after_in_child=note_fork)
    _own_place = rank, size
    if launched() or torchrun_place():
        # With no MPI to start again, the rank may replace its program and join then.
        os.environ[_PARENT] = f"{_launch_digest()} {rank} {size} {torchrun_place() and os.getpid()}"


def note_fork() -> None:
    """This process is a fork of one that has started MPI, or has joined its job."""
    global _forked_from
    place = launched()
    _forked_from = _own_place or (place[:2] if place else (0, 1))


def parent_place() -> tuple[int, int] | None:
    """In a helper process, the rank and size of the rank that it belongs to."""
    if _forked_from or _own_place:
        return _forked_from
    if not (place := torchrun_place() or launched()):
        return None
    digest, *parent = os.environ.get(_PARENT, "").split(" ")
    if digest == _launch_digest():  # or else a rank has launched a job of its own
        return None if parent[2:] == [str(os.getpid())] else (int(parent[0]), int(parent[1]))
    if not _in_multiprocessing_child():
        return None
    if torchrun_place():
        # It starts a function's ranks by multiprocessing too, and sets their variables afterwards.
        is_helper = b"TORCHELASTIC_RUN_ID=" in Path("/proc/self/environ").read_bytes()
    else:
        is_helper = "mpi4py.MPI" not in sys.modules
    return place[:2] if is_helper else None


def _launch_digest() -> str:
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_OF_A_JOB))
    return str(zlib.crc32(ascii(variables).encode()))


def _in_multiprocessing_child() -> bool:
    """A spawned child imports the script before it learns of its parent."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and (
        multiprocessing.parent_process() is not None
        or any(map(_STARTS_HELPER.match, sys.orig_argv))
    )
