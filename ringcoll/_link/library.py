"""Loading MPI. Importing mpi4py.MPI starts it, so that waits until it is needed."""

import os
import sys
from functools import cache
from typing import Any

from ringcoll._errors import RingError

NO_LIBRARY = (
    "mpi4py cannot load an MPI library. On a cluster, load the site's MPI module; "
    "elsewhere run `pip install mpich`"
)

# The innermost launcher first: mpiexec may run inside a Slurm step.
_LAUNCHER_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpirun",
    "PMI_SIZE": "a PMI launcher (MPICH's or Intel MPI's mpiexec, or srun)",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def launched_size() -> tuple[int, str] | None:
    """How many ranks the launcher says it started, and the variable that says so."""
    for variable in _LAUNCHER_SIZES:
        if os.environ.get(variable, "").isdecimal():
            return int(os.environ[variable]), variable
    return None


@cache
def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:
        raise RingError(f"{NO_LIBRARY} ({str(error).splitlines()[0]})") from error
    if not MPI.Is_initialized():
        raise RingError("MPI has not been started: with mpi4py.rc.initialize off, call MPI.Init()")
    size, variable = launched_size() or (1, "")
    if size > 1 and not MPI.Is_finalized() and MPI.COMM_WORLD.Get_size() == 1:
        raise RingError(
            f"{_LAUNCHER_SIZES[variable]} started {size} ranks ({variable}={size}), but this "
            f"process is alone in its MPI world: the launcher does not match {_name(MPI)}, which "
            "mpi4py loaded. Start the job with `ringcoll run` or that library's own mpiexec; "
            "under Slurm, try srun --mpi=pmix or --mpi=pmi2"
        )
    # Imported here because it builds on this module.
    from ringcoll._link.leaving import notice_finalize

    notice_finalize()
    return MPI


def load_mpi() -> Any:
    """The mpi4py.MPI module, ready for use."""
    mpi = _import_mpi()
    if mpi.Is_finalized():
        raise RingError("MPI has been finalized")
    return mpi


def running_mpi() -> Any | None:
    """The module, if somebody has started MPI and not yet finalized it."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    running = hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi if running else None


def library_name() -> str:
    """Such as 'MPICH 5.0.2'."""
    return _name(_import_mpi())


def _name(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"
