"""torchrun's flags, and what they mean for a job that MPI starts."""

import argparse
import os
import re
from collections.abc import Collection
from typing import Any

from ringcoll._cli.command import Idle, add_idle_flags
from ringcoll._cli.run import add_host_arguments, add_job_arguments
from ringcoll._launch.hosts import given_hosts, place
from ringcoll._launch.slurm import (
    allocated_cpus,
    allocated_hosts,
    check_started_once,
    in_slurms_order,
)
from ringcoll._runtime.cores import allowed_cpus

_IDLE = (
    *("--rdzv-conf", "--local-addr", "--monitor-interval", "--start-method"),
    *("--event-log-handler", "--shutdown-timeout"),
)
_ALL_CORES = ("auto", "cpu")
_ONE_LAUNCHER = "run the command once, on one host, and name all the hosts with `--host a,b`"
_REAL_TORCHRUN = "Or use `ringcoll exec torchrun ...`, which takes all of torchrun's flags"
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
_SHORT = {"--module": ["-m"], "--redirects": ["-r"], "--tee": ["-t"]}


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _spellings(flag: str) -> list[str]:
    return list(dict.fromkeys([flag, f"--{_name(flag)}", *_SHORT.get(flag, ())]))


def _abbreviations(flag: str, flags: Collection[str]) -> list[str]:
    """argparse's own would make a script's `--n` an ambiguous flag of the launcher's."""
    others = [word for other in flags if other != flag for word in _spellings(other)]
    starts = {word[:end] for word in _spellings(flag) for end in range(3, len(word))}
    return sorted(start for start in starts if not any(word.startswith(start) for word in others))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    details_by_flag: dict[str, dict[str, Any]] = {}

    def add(flag: str, help: str = argparse.SUPPRESS, **details: Any) -> None:
        action = parser.add_argument(*_spellings(flag), help=help, **details)
        if text := os.environ.get(f"PET_{action.dest.upper()}"):  # as torchrun does
            action.default = text != "0" if action.nargs == 0 else text
        details_by_flag[flag] = details | {"dest": action.dest, "default": argparse.SUPPRESS}

    add("--nproc-per-node", "ranks on each host: a number, `cpu` or `auto`", metavar="N")
    add("--nnodes", "how many hosts; default: all that are named or allocated", metavar="N")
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
    flags = [*details_by_flag, *_IDLE]
    for flag, details in details_by_flag.items():
        parser.add_argument(*_abbreviations(flag, flags), help=argparse.SUPPRESS, **details)
    idle = [word for flag in _IDLE for word in (*_spellings(flag), *_abbreviations(flag, flags))]
    add_idle_flags(parser, Idle("", " ".join(idle)))
    add_host_arguments(parser, "-H", "--host")
    add_job_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script and its arguments")


def _refusal(what: str, advice: str) -> ValueError:
    return ValueError(f"{what} cannot be honoured: {advice}. {_REAL_TORCHRUN}")


def check_flags(options: argparse.Namespace) -> None:
    check_started_once(given_hosts(options.hosts, options.hostfile))
    for flag, (harmless, advice) in _REFUSED.items():
        if (value := getattr(options, _name(flag))) != harmless:
            raise _refusal(f"{flag} {value}", advice)
    if options.log_dir and options.tee != "0":
        raise _refusal("--tee with --log-dir", _ONE_LOG)
    if options.log_dir:
        options.idle_flags += ["--log-dir"]
    if options.virtual_local_rank:
        raise _refusal("--virtual-local-rank", "it is for GPUs, so leave it out")
    if options.module and options.no_python:
        raise ValueError("give --module or --no-python, not both")
    if options.max_restarts < 0:
        raise ValueError(f"--max-restarts must be at least 0, not {options.max_restarts}")
    if not 0 <= (options.master_port or 0) < 1 << 16:
        raise ValueError(f"--master-port must be from 0 to 65535, not {options.master_port}")


def ranks_by_host(options: argparse.Namespace) -> dict[str, int]:
    """Empty for a job on this host, outside an allocation."""
    listed = given_hosts(options.hosts, options.hostfile)
    least, most = (1, None) if options.nnodes is None else _node_range(options.nnodes)
    allocated = [] if listed else allocated_hosts()
    if not (listed or allocated):
        # On each node of an elastic job, this command would start a separate job.
        if most and most > 1:
            raise _refusal(f"--nnodes {options.nnodes} without a list of hosts", _ONE_LAUNCHER)
        return {}
    nodes = most or (1 if options.standalone else len(allocated))
    hosts = in_slurms_order(place(listed or allocated[:nodes], None))
    if not least <= len(hosts) <= (most or len(hosts)):
        source = "list" if listed else "allocation"
        raise ValueError(f"--nnodes is {options.nnodes}, but the {source} has {len(hosts)}")
    if options.nproc_per_node is None:
        return hosts
    if allocated and options.nproc_per_node in _ALL_CORES:
        cpus = allocated_cpus()
        return {name: cpus.get(name, 1) for name in hosts}
    each = ranks_here(options)
    for name, slots in listed:
        if slots and hosts[name] < each:
            raise ValueError(f"--nproc-per-node is {each}, but {name} has slots for {hosts[name]}")
    return dict.fromkeys(hosts, each)


def _node_range(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise ValueError(f"--nnodes must be a number from 1, or MIN:MAX, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def ranks_here(options: argparse.Namespace) -> int:
    text = "1" if options.nproc_per_node is None else options.nproc_per_node
    if text in _ALL_CORES:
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
