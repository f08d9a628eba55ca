"""Run a torchrun job with ringcoll in place of Gloo."""

import argparse
import os
import signal
import socket
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from ringcoll._cli.command import note_idle_flags
from ringcoll._cli.run import exported, split_flags
from ringcoll._cli.torchrun import rank
from ringcoll._cli.torchrun.flags import (
    add_arguments,
    check_flags,
    ranks_by_host,
    ranks_here,
    shown_ranks,
)
from ringcoll._launch import Launch, free_port, launch, runner
from ringcoll._launch.hosts import Host, first_address
from ringcoll._launch.processes import exit_status, ready

__all__ = ["add_arguments", "main"]

_STATIC_PORT = 29500  # torchrun's, for an endpoint that names none


def main(options: argparse.Namespace) -> int:
    check_flags(options)
    hosts = ranks_by_host(options)
    counts = list(hosts.values()) or [ranks_here(options)]
    address, port = _store_address(options, list(hosts))
    job = Launch(
        rank.command(counts, _program(options)),
        sum(counts),
        [Host(*host) for host in hosts.items()],
        _variables(options, counts) | {"MASTER_ADDR": address} | exported(options.x),
        split_flags(options.mpi_args),
        tag_output=options.tag_output or options.tee != "0",
        shown_ranks=shown_ranks(options, counts),
        trace=options.trace,
    )
    note_idle_flags("ringcoll", options)
    proviso = ", if the command keeps PYTHONPATH" if options.no_python else ""
    _say(f"torch.distributed will use ringcoll in place of Gloo{proviso}")
    with _watching_signals() as signalled:
        for restarts in range(options.max_restarts + 1):
            if restarts:
                _say(f"starting the job again (restart {restarts} of {options.max_restarts})")
            job.variables["TORCHELASTIC_RESTART_COUNT"] = str(restarts)
            job.variables["MASTER_PORT"] = str(port or free_port())
            status = launch(job, dry_run=options.dry_run)
            # SIGPIPE: nobody reads the output any more.
            if status in (0, exit_status(-signal.SIGPIPE)) or signalled():
                break
    return status


def _say(text: str) -> None:
    print(f"ringcoll: {text}", file=sys.stderr, flush=True)


def _program(options: argparse.Namespace) -> list[str]:
    command: list[str] = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise ValueError("there is no script to run")
    if options.no_python and not options.run_path:
        return command
    python = [os.environ.get("PYTHON_EXEC", sys.executable), "-u", runner.__file__]
    return [*python, *(["-m"] if options.module and not options.run_path else []), *command]


def _variables(options: argparse.Namespace, counts: list[int]) -> dict[str, str]:
    """Those of torchrun's that are the same on every rank and after every restart."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if max(counts) > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    run_id = None if options.standalone else options.rdzv_id
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "GROUP_WORLD_SIZE": str(len(counts)),
        "ROLE_NAME": options.role,
        "ROLE_WORLD_SIZE": str(sum(counts)),
        "TORCHELASTIC_ERROR_FILE": "",
        "TORCHELASTIC_MAX_RESTARTS": str(options.max_restarts),
        "TORCHELASTIC_RUN_ID": run_id or str(uuid.uuid4()),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": options.signals_to_handle,
    }


def _store_address(options: argparse.Namespace, hosts: list[str]) -> tuple[str, int | None]:
    """Like torchrun, it heeds the flags only for a static rendezvous, and never the variables."""
    first = first_address(hosts)
    if options.standalone or options.rdzv_backend != "static":
        given = ("rdzv_endpoint", "master_addr", "master_port")
        options.idle_flags += [f"--{n.replace('_', '-')}" for n in given if getattr(options, n)]
        return first, None
    if options.rdzv_endpoint:
        try:
            endpoint = urlsplit(f"//{options.rdzv_endpoint.strip()}")
            port = _STATIC_PORT if endpoint.port is None else endpoint.port
        except ValueError as error:
            raise ValueError(f"--rdzv-endpoint {options.rdzv_endpoint}: {error}") from None
        return endpoint.hostname or first, port
    if options.master_port is None and len(hosts) <= 1:
        return first, None
    return options.master_addr or first, options.master_port


@contextmanager
def _watching_signals() -> Iterator[Callable[[], bool]]:
    """Whether `launch` has caught a signal. A job that was told to stop must not start again."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield lambda: bool(ready([reader.fileno()], 0))
        finally:
            signal.set_wakeup_fd(previous)
