"""`horovod.run`: call a function on several ranks, from an ordinary Python process."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ringcoll._cli.run import split_flags
from ringcoll._front import load_mpi
from ringcoll._launch import Launch, launch
from ringcoll._launch.hosts import given_hosts
from ringcoll.horovod._elastic.driver import launch_elastic
from ringcoll.horovod._elastic.rules import Elastic
from ringcoll.horovod._pickling import dumps

_RANK_PROGRAM = "import sys; from ringcoll.horovod.runner import _serve; _serve(sys.argv[1])"


def run(
    func: Callable[..., Any],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Any = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: int | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Any = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Any]:
    """Each rank's `func(*args, **kwargs)`, in rank order.

    The call and its results pass through a temporary folder, which rank 0 must be able to reach.
    """
    least, most = min_np or min_num_proc, max_np or max_num_proc
    elastic = Elastic(least, most, slots, host_discovery_script, reset_limit)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(dumps((func, args, kwargs or {})))
        job = Launch(
            [executable or sys.executable, "-c", _RANK_PROGRAM, folder],
            np or max(num_proc, least or num_proc),
            given_hosts(hosts, hostfile),
            {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            split_flags([mpi_args or ""]),
            tag_output=True,
        )
        start = partial(launch_elastic, options=elastic) if elastic.wanted else launch
        if status := start(job, verbose=bool(verbose)):
            raise RuntimeError(f"horovod.run failed with status {status}: see the ranks' errors")
        return list(map(pickle.loads, pickle.loads(Path(folder, "results").read_bytes())))


def _serve(folder: str) -> None:
    comm = load_mpi().COMM_WORLD.Dup()
    call = comm.bcast(Path(folder, "call").read_bytes() if comm.rank == 0 else None)
    func, args, kwargs = pickle.loads(call)
    results = comm.gather(dumps(func(*args, **kwargs)))
    if comm.rank == 0:
        Path(folder, "results").write_bytes(pickle.dumps(results))
