"""Starts a job through MPI's own launcher."""

import math
import os
import shlex
import shutil
import socket
import sys
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from ringcoll._launch import runner
from ringcoll._launch.hosts import Host, first_address, place
from ringcoll._launch.job import Starter
from ringcoll._launch.mpiexec import find_mpiexec
from ringcoll._launch.output import Output
from ringcoll._launch.processes import FOLDER_VARIABLE, MARK_VARIABLE
from ringcoll._launch.slurm import (
    allocated_hosts,
    check_started_once,
    in_slurms_order,
    mpiexec_settings,
)
from ringcoll._launch.supervisor import Ending, Patience, supervise
from ringcoll._settings import read_settings
from ringcoll._trace.pipe import WANTED_VARIABLE

# How the ranks of an elastic job reach its launcher. It holds a key, so it is never shown.
INVITATION_VARIABLE = "RINGCOLL_ELASTIC_INVITATION"
# A job that a rank or a Slurm step starts must not join that one's own.
_OF_OUTER_JOB = (INVITATION_VARIABLE, "PMIX_NAMESPACE", "PMIX_RANK")
# Open MPI sends other hosts only the variables that it is told to. These it must not be told:
# they describe one host or an outer job, or are settings of its own, which it does send.
_UNEXPORTED_PREFIXES = ("SLURM_", "SLURMD_", "OMPI_", "PMIX_", "PRTE_")
_UNEXPORTED = ("HOSTNAME", "DISPLAY")
# mpiexec's own flags, with which the user takes these choices from the launcher.
_HOST_FLAGS = {"H", "host", "hosts", "f", "hostfile", "machinefile", "rankfile", "ppn"}
_FOLDER_FLAGS = {"wd", "wdir", "gwdir"}
_GRACE_SECONDS = 30.0  # as long as Slurm and Kubernetes wait by default before they kill


@dataclass
class Launch:
    command: list[str]
    ranks: int | None
    hosts: list[Host] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    mpi_flags: list[str] = field(default_factory=list)
    tag_output: bool = False
    shown_ranks: Collection[int] | None = None
    trace: str | None = None  # a path
    runner: list[str] | None = None  # Python's arguments that go before the program


def launch(job: Launch, dry_run: bool = False, verbose: bool = False) -> int:
    """Run the job to its end, and return the status of the rank that failed, or 0."""
    if dry_run:
        print(_describe(job, starter_for(job)))
        return 0
    return launch_once(job, verbose).status


def launch_once(
    job: Launch,
    verbose: bool = False,
    invitation: str = "",
    must_end: Callable[[], bool] = lambda: False,
) -> Ending:
    """For a launcher that may start the job again. `must_end` is called every few moments."""
    starter, program = starter_for(job, invitation), _program(job)
    if verbose:
        print(_describe(job, starter), file=sys.stderr)
    patience = Patience(read_settings({}).warn_after, _grace())
    output = Output(job.tag_output, job.shown_ranks, job.trace)
    return supervise(starter, program, output, patience, must_end)


def hosts_for(job: Launch) -> list[Host]:
    """Those that were named, else those of the allocation. None leaves the choice to mpiexec."""
    check_started_once(job.hosts)
    return job.hosts or ([] if _has_flag(job, _HOST_FLAGS) else allocated_hosts(job.ranks))


def starter_for(job: Launch, invitation: str = "") -> Starter:
    listed = hosts_for(job)
    if job.ranks is None and not listed:
        raise ValueError("say how many ranks to start, or give a list of hosts")
    if job.ranks is not None and job.ranks < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {job.ranks}")
    hosts = in_slurms_order(place(listed, job.ranks)) if listed else {}
    mpiexec = find_mpiexec()
    inherited = {name: value for name, value in os.environ.items() if name not in _OF_OUTER_JOB}
    exports = filter(_is_exported, inherited)
    variables = mpiexec.environment() | _meeting_point(hosts) | job.variables
    flags = job.mpi_flags
    if hosts and not _has_flag(job, _FOLDER_FLAGS):
        # The wrapper enters it. Where it is missing, mpiexec takes another or fails obscurely.
        variables[FOLDER_VARIABLE], flags = os.getcwd(), [*flags, "-wdir", os.sep]
    variables |= {} if job.trace is None else {WANTED_VARIABLE: "1"}
    variables |= {INVITATION_VARIABLE: invitation} if invitation else {}
    ranks = job.ranks or sum(hosts.values())
    return Starter(
        mpiexec.command(ranks, hosts, sorted({*exports, *variables}), flags),
        inherited | mpiexec_settings(hosts) | variables | {MARK_VARIABLE: uuid.uuid4().hex},
        ranks,
    )


def _has_flag(job: Launch, names: set[str]) -> bool:
    flags = [word for word in job.mpi_flags if word.startswith("-")]
    return any(flag.lstrip("-").partition("=")[0] in names for flag in flags)


def _is_exported(name: str) -> bool:
    is_own = name in _UNEXPORTED or name.startswith(_UNEXPORTED_PREFIXES)
    return name[:1].isidentifier() and not is_own


def _describe(job: Launch, starter: Starter) -> str:
    assignments = [f"{name}={shlex.quote(value)}" for name, value in job.variables.items()]
    return " ".join([*assignments, shlex.join(starter.command("rank", _program(job)))])


def _grace() -> float:
    text = os.environ.get("RINGCOLL_GRACE") or _GRACE_SECONDS
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) or math.inf
    raise ValueError(f"RINGCOLL_GRACE must be a number of seconds, or 0 for ever, not {text!r}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _meeting_point(hosts: dict[str, int]) -> dict[str, str]:
    """Where rank 0 serves torch.distributed's store, as torchrun would have set it."""
    names = list(hosts) or [host.name for host in allocated_hosts()]
    defaults = {"MASTER_ADDR": first_address(names), "MASTER_PORT": str(free_port())}
    return {name: os.environ.get(name, value) for name, value in defaults.items()}


def _program(job: Launch) -> list[str]:
    """Python runs under `runner.py`, so that a rank that fails does not wait in MPI_Finalize."""
    command = job.command[job.command[:1] == ["--"] :]
    if not command:
        raise ValueError("there is no script or command to run")
    if command[0].endswith(".py") and (os.path.exists(command[0]) or not shutil.which(command[0])):
        command = [sys.executable, *command]
    path = shutil.which(command[0], path=job.variables.get("PATH")) or ""
    folder, name = os.path.split(path)
    if job.runner and _is_python_script(path):  # such as pytest
        command, name = [sys.executable, path, *command[1:]], "python"
    python, *rest = command
    flags = []
    while rest and rest[0] in ("-u", "-O", "-OO", "-B"):
        flags.append(rest.pop(0))
    has_program = rest and (not rest[0].startswith("-") or rest[0] in ("-m", "-c"))
    is_python = name.startswith("python") and (
        job.runner or folder == os.path.dirname(sys.executable)
    )
    if is_python and has_program:
        return [python, *flags, runner.__file__, *(job.runner or []), *rest]
    if job.runner:
        raise ValueError(
            f"cannot tell which Python program `{shlex.join(command)}` runs: "
            f"put `{shlex.join(job.runner)}` among Python's arguments yourself"
        )
    return command


def _is_python_script(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return (line := file.readline(256)).startswith(b"#!") and b"python" in line
    return False
