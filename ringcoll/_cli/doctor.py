"""Show the MPI library, launcher, kernels and cores, and run a small checked ring."""

import argparse
import os
import shutil
import sys
from collections import Counter

import numpy as np

import ringcoll as rc
from ringcoll._cli.run import add_host_arguments
from ringcoll._extension import native
from ringcoll._launch import Launch, hosts_for, launch
from ringcoll._launch.hosts import given_hosts
from ringcoll._launch.mpiexec import INTEL_MPI, family_of_launcher, find_mpiexec
from ringcoll._ring import communicator_for
from ringcoll._runtime.cores import usable_cores
from ringcoll._transport.mpi.library import (
    intel_providers,
    launched_size,
    library_name,
    load_mpi,
    srun_flag,
)

_THREAD_LEVELS = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=int, help="ranks in the ring; default: the hosts' slots, or 2")
    add_host_arguments(parser, "-H", "--host")


def main(options: argparse.Namespace) -> int:
    hosts = given_hosts(options.hosts, options.hostfile)
    if launched_size() and not hosts:
        return _check_ring()
    _show(
        "ringcoll", f"{rc.__version__} on Python {sys.version.split()[0]}, NumPy {np.__version__}"
    )
    _show("cores", f"{usable_cores():g}")
    mpiexec = find_mpiexec()
    _show("launcher", mpiexec.path)
    on_path = shutil.which("mpiexec")
    if not on_path or family_of_launcher(on_path) != mpiexec.family:
        found = f"{on_path} belongs to another MPI" if on_path else "there is no mpiexec on PATH"
        folder = os.path.dirname(mpiexec.path)
        _show("to change", f"{found}: use `ringcoll run`, or put {folder} first on PATH")
    for name, value in intel_providers().items() if mpiexec.family == INTEL_MPI else ():
        _show("to change", f"for plain mpiexec or srun between hosts, export {name}={value}")
    job = Launch([sys.executable, "-m", "ringcoll", "doctor"], options.n, hosts)
    if job.ranks is None and not hosts_for(job):
        job.ranks = 2
    status = launch(job)
    if status and hosts:
        paths = f"{sys.executable} and {os.getcwd()}"
        _show("to check", f"each host needs ssh without a password, and {paths}")
    return status


def _show(topic: str, text: str) -> None:
    print(f"{topic + ':':14}{text}", flush=True)


def _check_ring() -> int:
    mpi, ring = load_mpi(), communicator_for(None, "doctor")
    wrong = 0
    for count in (3, 1 << 20):
        ramp = np.arange(count)
        expected = ramp * ring.size + sum(range(ring.size))
        wrong += int(np.count_nonzero(rc.allreduce(ramp + ring.rank) != expected))
    wrong = mpi.COMM_WORLD.allreduce(wrong)
    hosts = mpi.COMM_WORLD.gather(os.uname().nodename)
    if ring.rank == 0:
        level = next(n for n in _THREAD_LEVELS if getattr(mpi, f"THREAD_{n}") == mpi.Query_thread())
        stats, (*_, sharers, cores) = ring.stats(), ring.topology
        _show("MPI library", library_name())
        if shutil.which("srun"):
            _show("under Slurm", f"`ringcoll run` in an allocation, or `srun {srun_flag(mpi)}`")
        _show("thread level", level)
        _show("kernels", stats.kernels)
        no_shm, no_reads = ring.connection.why_no_shm, ring.connection.why_no_single_copy
        _show("link", stats.link + (f" ({no_shm})" if no_shm else ""))
        _show("single copy", f"no ({no_reads})" if no_reads else "yes, by process_vm_readv")
        _show("hosts", ",".join(f"{name}:{ranks}" for name, ranks in Counter(hosts).items()))
        _show("this host", f"{sharers} ranks on {cores:g} cores")
        _show("ring", f"{ring.size} ranks, " + (f"{wrong} WRONG elements" if wrong else "correct"))
        advice = {
            "install a C compiler and reinstall ringcoll, for much faster calls": native is None,
            "threads need an MPI at thread level MULTIPLE": level != "MULTIPLE",
            "ranks outnumber cores, so use fewer for speed": ring.topology.crowded,
        }
        for text in filter(advice.get, advice):
            _show("to change", text)
    return int(wrong > 0)
