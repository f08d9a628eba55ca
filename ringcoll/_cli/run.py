"""Start a script or command on several ranks, with the mpiexec that matches mpi4py's MPI."""

import argparse
import os
import shlex

from ringcoll._launch import Launch, launch
from ringcoll._launch.hosts import given_hosts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "-np", type=int, metavar="RANKS", help="default: all the hosts' slots")
    add_host_arguments(parser, "-H", "--host")
    add_job_arguments(parser)
    add("--mpi4py", action="store_true", help="carry an mpi4py program's own collectives")
    add("--report", action="store_true", help="with --mpi4py: sum them up at the end")
    add("command", nargs=argparse.REMAINDER, help="a .py file or any command, and its arguments")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tag-output", action="store_true", help="start each line with [1,RANK]<stdout>:")
    add(
        "-x",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="set a variable on every rank, or pass on its value from here",
    )
    add("--mpi-args", action="append", default=[], metavar="FLAGS", help="more flags for mpiexec")
    add("--trace", metavar="FILE", help="write a trace of all ranks, and say which were waited for")
    add("--dry-run", action="store_true", help="print the mpiexec command and stop")


def add_host_arguments(parser: argparse.ArgumentParser, *flags: str) -> None:
    either = parser.add_mutually_exclusive_group().add_argument
    either(*flags, dest="hosts", metavar="HOST[:SLOTS],...", help="the hosts to run on")
    either("--hostfile", "-hostfile", metavar="FILE", help="lines of `host slots=2` or `host:2`")


def exported(assignments: list[str]) -> dict[str, str]:
    variables = {}
    for name, has_value, value in (assignment.partition("=") for assignment in assignments):
        if not name.isidentifier():
            raise ValueError(f"-x {name}: that is not a variable's name")
        if not has_value and name not in os.environ:
            raise ValueError(f"-x {name}: the variable is not set here; use -x {name}=VALUE")
        variables[name] = value if has_value else os.environ[name]
    return variables


def split_flags(texts: list[str]) -> list[str]:
    try:
        return [word for text in texts for word in shlex.split(text)]
    except ValueError as error:
        raise ValueError(f"cannot split the MPI flags {' '.join(texts)!r}: {error}") from None


def main(options: argparse.Namespace) -> int:
    if options.report and not options.mpi4py:
        raise ValueError("--report needs --mpi4py; for ringcoll's own calls, use --trace")
    runner = ["-m", "ringcoll.mpi4py", *["--report"] * options.report]
    job = Launch(
        options.command,
        options.n,
        given_hosts(options.hosts, options.hostfile),
        exported(options.x),
        split_flags(options.mpi_args),
        tag_output=options.tag_output,
        trace=options.trace,
        runner=runner if options.mpi4py else None,
    )
    return launch(job, dry_run=options.dry_run)
