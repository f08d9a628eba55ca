"""torchrun's flags, and what they mean for a job that MPI starts."""

import argparse
import os
import re
from typing import Any

from ringcoll._cli.command import Idle, add_idle_flags
from ringcoll._cli.run import add_host_arguments, add_job_arguments
from ringcoll._launch.hosts import given_hosts, place
from ringcoll._runtime.cores import allowed_cpus

_IDLE = (
    *("--rdzv-conf", "--local-addr", "--monitor-interval", "--start-method"),
    *("--event-log-handler", "--shutdown-timeout"),
)
_ONE_LAUNCHER = "run the command once, on one host, and name all the hosts with `--host a,b`"
_ONE_LOG = "write `--tag-output`, and end the command with `2>&1 | tee FILE`"
# Each flag's harmless value, and what to write in place of any other.
_REFUSED = {
    "--node-rank": ("0", _ONE_LAUNCHER),
    "--redirects": ("0", _ONE_LOG),
    "--logs-specs": ("", _ONE_LOG),
    "--duplicate-stdout-filters": ("", _ONE_LOG),
    "--duplicate-stderr-filters": ("", _ONE_LOG),
    "--numa-binding": ("", 'bind the ranks through mpiexec, as in `--mpi-args "--bind-to numa"`'),
}
# The last two are the abbreviations that people type.
_ALIASES = {
    "--module": ["-m"],
    "--redirects": ["-r"],
    "--tee": ["-t"],
    "--nnodes": ["--nnode"],
    "--nproc-per-node": ["--nproc"],
}


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _spellings(flag: str) -> list[str]:
    return list(dict.fromkeys([flag, f"--{_name(flag)}", *_ALIASES.get(flag, ())]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, help: str = argparse.SUPPRESS, **details: Any) -> None:
        action = parser.add_argument(*_spellings(flag), help=help, **details)
        if text := os.environ.get(f"PET_{action.dest.upper()}"):  # as torchrun does
            action.default = text != "0" if action.nargs == 0 else text

    add("--nproc-per-node", "ranks on each host: a number, `cpu` or `auto`", metavar="N")
    add("--nnodes", "checked against the number of hosts", metavar="N")
    add("--standalone", "put the store on a free port, whatever else is given", action="store_true")
    add("--max-restarts", "start a failed job again", type=int, default=0, metavar="N")
    add("--module", "run a module, as `python -m` does", action="store_true")
    add("--no-python", "run any command", action="store_true")
    add("--master-addr", "rank 0's address; default: the first host", metavar="HOST")
    add("--master-port", "the store's port; default: a free one", type=int, metavar="PORT")
    add("--rdzv-id", "sets TORCHELASTIC_RUN_ID", metavar="ID")
    add("--role", "sets ROLE_NAME", default="default")
    add("--local-ranks-filter", "show only these local ranks' stdout", default="", metavar="0,1")
    add("--run-path", action="store_true")
    add("--virtual-local-rank", action="store_true")
    add("--rdzv-backend", default="static")
    add("--rdzv-endpoint")
    add("--log-dir")
    add("--tee", default="0")
    add("--signals-to-handle", default="SIGTERM,SIGINT,SIGHUP,SIGQUIT")
    for flag, (harmless, _) in _REFUSED.items():
        add(flag, default=harmless)
    add_idle_flags(parser, Idle("", " ".join(word for flag in _IDLE for word in _spellings(flag))))
    add_host_arguments(parser, "-H", "--host")
    add_job_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its arguments")


def check_flags(options: argparse.Namespace) -> None:
    for flag, (harmless, advice) in _REFUSED.items():
        if (value := getattr(options, _name(flag))) != harmless:
            raise ValueError(f"{flag} {value} cannot be honoured: {advice}")
    if options.log_dir and options.tee != "0":
        raise ValueError(f"--tee with --log-dir cannot be honoured: {_ONE_LOG}")
    if options.log_dir:
        options.idle_flags += ["--log-dir"]
    if options.virtual_local_rank:
        raise ValueError("--virtual-local-rank is for GPUs, and cannot be honoured: leave it out")
    if options.module and options.no_python:
        raise ValueError("give --module or --no-python, not both")
    if options.max_restarts < 0:
        raise ValueError(f"--max-restarts must be at least 0, not {options.max_restarts}")
    if not 0 <= (options.master_port or 0) < 1 << 16:
        raise ValueError(f"--master-port must be from 0 to 65535, not {options.master_port}")


def ranks_by_host(options: argparse.Namespace) -> dict[str, int]:
    listed = given_hosts(options.hosts, options.hostfile)
    hosts = place(listed, None) if listed else {"127.0.0.1": 1}
    if options.nnodes is not None:
        least, most = _node_range(options.nnodes)
        # On each node of an elastic job, this command would start a separate job.
        if most > 1 and not listed:
            raise ValueError(f"--nnodes {options.nnodes} needs a list of hosts: {_ONE_LAUNCHER}")
        if not least <= len(hosts) <= most:
            raise ValueError(f"--nnodes is {options.nnodes}, but the list has {len(hosts)}")
    if options.nproc_per_node is None:
        return hosts
    each = _ranks_per_host(options.nproc_per_node)
    for name, slots in listed:
        if slots and hosts[name] < each:
            raise ValueError(f"--nproc-per-node is {each}, but {name} has slots for {hosts[name]}")
    return dict.fromkeys(hosts, each)


def _node_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise ValueError(f"--nnodes must be a number from 1, or MIN:MAX, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _ranks_per_host(text: str) -> int:
    if text in ("auto", "cpu"):
        return len(allowed_cpus())
    if not text.strip().isdecimal() or int(text) < 1:
        raise ValueError(f"--nproc-per-node must be a number from 1, `cpu` or `auto`, not {text!r}")
    return int(text)


def shown_ranks(options: argparse.Namespace, counts: list[int]) -> list[int] | None:
    if not (text := options.local_ranks_filter):
        return None
    if not all(word.strip().isdecimal() for word in text.split(",")):
        raise ValueError(f"--local-ranks-filter must be numbers such as 0,1, not {text!r}")
    shown = set(map(int, text.split(",")))
    local_ranks = [local for count in counts for local in range(count)]
    return [rank for rank, local in enumerate(local_ranks) if local in shown]
