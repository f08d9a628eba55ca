"""Loading MPI. Importing mpi4py.MPI starts it, so that waits until it is needed."""

import importlib
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import mpi4py

from ringcoll._errors import RingError, log
from ringcoll._runtime.launcher import (
    HELPER,
    claim_rank,
    launched,
    parent_place,
    torch_world_size,
    under_hydra,
)
from ringcoll._settings import settings_before_a_ring

on_start: list[Callable[[], None]] = []
_imported_by_ringcoll = False


class MessageTag:
    """Of the messages on a ring's own communicator."""

    OPENING = 1
    SEGMENT = 2
    NOTICE = 3
    HEADER = 5
    FIRST_BODY = 6  # and all above it


def name_of_op(op: object, names: list[str]) -> str | None:
    """Which of these MPI ops it is: "" for another, and None if it is no MPI op."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if not isinstance(op, getattr(mpi, "Op", ())):
        return None
    return next((name for name in names if op == getattr(mpi, name)), "")


def no_library(error: str) -> str:
    """What to do about the error with which mpi4py.MPI failed to import."""
    advice = "On a cluster, load the site's MPI module; elsewhere run `pip install mpich`"
    if shutil.which("mpiexec.mpich"):
        advice = (
            "Debian's MPICH has a file name that mpi4py's wheel does not know. Install "
            "libmpich-dev and run `pip install --force-reinstall --no-cache-dir --no-binary mpi4py "
            "mpi4py`, or else run `pip install mpich`"
        )
    cause = error.strip().partition("\n")[0]
    return f"mpi4py cannot load an MPI library ({cause}). {advice}"


def intel_providers() -> dict[str, str]:
    """Intel MPI's wheel needs this between hosts. mpi4py would set it to the folder above."""
    folder = os.path.join(sys.prefix, "lib", "libfabric")
    is_there = os.path.exists(os.path.join(folder, "libtcp-fi.so"))
    return {"FI_PROVIDER_PATH": folder} if is_there and "FI_PROVIDER_PATH" not in os.environ else {}


def srun_flag(mpi: Any) -> str:
    has_pmix = mpi.get_vendor()[0] == "Open MPI" or "pmix" in mpi.Get_library_version()
    return "--mpi=pmix" if has_pmix else "--mpi=pmi2"


def launched_size() -> int | None:
    return place.size if (place := launched()) else None


@cache
def world_of(mpi: Any) -> Any:
    """As it was first seen. Some programs later assign a part of it to MPI.COMM_WORLD."""
    return mpi.COMM_WORLD


@cache
def _import_mpi() -> Any:
    try:
        mpi = sys.modules.get("mpi4py.MPI") or _start_mpi()
    except RingError:
        raise
    except (ImportError, RuntimeError, OSError) as error:
        raise RingError(no_library(str(error))) from error
    if not mpi.Is_initialized():
        _check_launcher(mpi)
        raise RingError("MPI has not been started: with mpi4py.rc.initialize off, call MPI.Init()")
    if not mpi.Is_finalized():
        _check_launcher(mpi, world_of(mpi).Get_size())
        claim_rank(world_of(mpi).Get_rank(), world_of(mpi).Get_size())
        for hook in on_start:
            hook()
    return mpi


def _start_mpi() -> Any:
    """As importing mpi4py.MPI would, but first look at the launcher: the wrong one can be fatal."""
    global _imported_by_ringcoll
    _imported_by_ringcoll = True
    options = mpi4py.rc
    initialize, finalize = options.initialize, options.finalize
    # mpi4py's variables override its options, so then it is left to do everything.
    if not initialize or any(name.startswith("MPI4PY_RC_") for name in os.environ):
        return importlib.import_module("mpi4py.MPI")
    options(initialize=False, finalize=finalize is not False)
    providers = intel_providers()
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    finally:
        options.initialize, options.finalize = initialize, finalize
    if mpi.get_vendor()[0] == "Intel MPI":
        os.environ.update(providers)
    _check_launcher(mpi)
    level = options.thread_level.upper() if options.threads else "SINGLE"
    with _warning_if_slow():
        if not mpi.Is_initialized():
            mpi.Init_thread(getattr(mpi, f"THREAD_{level}"))
    return mpi


@contextmanager
def _warning_if_slow() -> Iterator[None]:
    seconds = settings_before_a_ring().warn_after
    message = f"MPI is still starting after {seconds:g} s: some rank has not made its first call"
    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), log.warning, [message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def _check_launcher(mpi: Any, world_size: int | None = None) -> None:
    """Before MPI has started there is no `world_size`, and only certain failures are known."""
    _, size, variable, launcher = launched() or (0, 1, "", "")
    vendor, version = mpi.get_vendor()
    if world_size is not None:
        wrong = world_size == 1
    elif vendor == "Open MPI":  # which lost PMI-2 in version 5
        wrong = variable == "PMI_SIZE" and (under_hydra() or version >= (5,))
    else:
        lacks_pmix = "pmix" not in mpi.Get_library_version()
        wrong = variable == "OMPI_COMM_WORLD_SIZE" and lacks_pmix
        if (
            launcher == "srun"
            and "PMIX_NAMESPACE" in os.environ
            and vendor == "MPICH"
            and lacks_pmix
        ):
            raise RingError(f"{_name(mpi)} was built without PMIx: use `srun {srun_flag(mpi)}`")
    if wrong and size > 1:
        raise RingError(
            f"{launcher} started {size} ranks ({variable}={size}), but that "
            f"launcher does not match {_name(mpi)}, which mpi4py loaded, so each would run alone. "
            "Start the job with `ringcoll run` or that library's own mpiexec; under Slurm, use "
            f"`srun {srun_flag(mpi)}`"
        )
    if world_size == 1 and (size := torch_world_size()) > 1:
        raise RingError(
            f"torch takes this process for one of {size} ranks, but to MPI it is alone. torchrun "
            "and torch.multiprocessing do not start an MPI world: write `ringcoll torchrun` in "
            f"place of `torchrun`, or launch with `ringcoll run -n {size} script.py`. On one host, "
            "`Ring.from_store` makes a ring without MPI"
        )


def load_mpi() -> Any:
    """The mpi4py.MPI module, ready for use."""
    if parent_place():
        raise RingError(HELPER)
    mpi = _import_mpi()
    if mpi.Is_finalized():
        raise RingError("MPI has been finalized")
    return mpi


def running_mpi() -> Any | None:
    """The module, if somebody has started MPI and not yet finalized it."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    running = hasattr(mpi, "Is_finalized") and mpi.Is_initialized() and not mpi.Is_finalized()
    return mpi if running else None


def program_uses_mpi() -> bool:
    """Whether it imported mpi4py.MPI before ringcoll had to."""
    return not _imported_by_ringcoll


def allows_threads() -> bool:
    mpi = load_mpi()
    return bool(mpi.Query_thread() == mpi.THREAD_MULTIPLE)


def library_name() -> str:
    """Such as 'MPICH 5.0.2'."""
    return _name(_import_mpi())


def _name(mpi: Any) -> str:
    name, version = mpi.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"
