"""Starts a job through MPI's own launcher."""

import math
import os
import shlex
import shutil
import socket
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field

from ringcoll._launch import runner
from ringcoll._launch.hosts import Host, place
from ringcoll._launch.job import Starter
from ringcoll._launch.mpiexec import find_mpiexec
from ringcoll._launch.output import Output
from ringcoll._launch.supervisor import Ending, Patience, supervise
from ringcoll._settings import read_settings
from ringcoll._trace.pipe import WANTED_VARIABLE

# How the ranks of an elastic job reach its launcher. It holds a key, so it is never shown.
INVITATION_VARIABLE = "RINGCOLL_ELASTIC_INVITATION"
# Open MPI sends other hosts only the variables that it is told to.
_EXPORTED_PREFIXES = ("RINGCOLL_", "HOROVOD_", "PYTHON", "OMP_", "LD_LIBRARY_PATH")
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
    runner: list[str] | None = None  # Python's arguments that go in place of runner.py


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


def starter_for(job: Launch, invitation: str = "") -> Starter:
    if job.ranks is None and not job.hosts:
        raise ValueError("say how many ranks to start, or give a list of hosts")
    if job.ranks is not None and job.ranks < 1:
        raise ValueError(f"the number of ranks must be at least 1, not {job.ranks}")
    hosts = place(job.hosts, job.ranks) if job.hosts else {}
    mpiexec = find_mpiexec()
    # A job that a rank starts must not join that rank's own.
    inherited = {name: value for name, value in os.environ.items() if name != INVITATION_VARIABLE}
    exports = [name for name in inherited if name.startswith(_EXPORTED_PREFIXES)]
    variables = _meeting_point(hosts) | job.variables
    variables |= {} if job.trace is None else {WANTED_VARIABLE: "1"}
    variables |= {INVITATION_VARIABLE: invitation} if invitation else {}
    ranks = job.ranks or sum(hosts.values())
    return Starter(
        mpiexec.command(ranks, hosts, sorted({"PATH", *exports, *variables}), job.mpi_flags),
        inherited | mpiexec.environment() | variables,
        ranks,
    )


def _describe(job: Launch, starter: Starter) -> str:
    assignments = [f"{name}={shlex.quote(value)}" for name, value in job.variables.items()]
    return " ".join([*assignments, shlex.join(starter.command("rank", _program(job)))])


def _grace() -> float:
    text = os.environ.get("RINGCOLL_GRACE") or _GRACE_SECONDS
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) or math.inf
    raise ValueError(f"RINGCOLL_GRACE must be a number of seconds, or 0 for ever, not {text!r}")


def _meeting_point(hosts: dict[str, int]) -> dict[str, str]:
    """Where rank 0 serves torch.distributed's store, as torchrun would have set it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    defaults = {"MASTER_ADDR": next(iter(hosts), "127.0.0.1"), "MASTER_PORT": str(port)}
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
        return [python, *flags, *(job.runner or [runner.__file__]), *rest]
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
