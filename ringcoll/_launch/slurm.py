"""The Slurm allocation that the launcher runs in."""

import os
import re
from collections.abc import Collection

from ringcoll._launch.hosts import LOOPBACK, Host, parse_host_list
from ringcoll._runtime.launcher import in_batch_script

_COUNT = re.compile(r"([1-9]\d{0,8})(?:\(x(\d{1,6})\))?", re.ASCII)


def allocated_hosts(ranks: int | None = None) -> list[Host]:
    """A slot for each task, or none outside an allocation. More `ranks` are shared in proportion:
    scripts often ask for one task with many cores on each node."""
    in_step = _in_step()  # which may have only some of the job's nodes
    tasks = _by_node(
        "SLURM_STEP_NODELIST" if in_step else "SLURM_JOB_NODELIST",
        "SLURM_STEP_TASKS_PER_NODE" if in_step else "SLURM_TASKS_PER_NODE",
    )
    tasks_left = sum(tasks.values())
    ranks_left, hosts = max(ranks or 0, tasks_left), []
    for name, count in tasks.items():
        slots = -(-ranks_left * count // tasks_left)
        ranks_left, tasks_left = ranks_left - slots, tasks_left - count
        hosts.append(Host(name, slots))
    return hosts


def allocated_cpus() -> dict[str, int]:
    return _by_node("SLURM_JOB_NODELIST", "SLURM_JOB_CPUS_PER_NODE")


def in_slurms_order(hosts: dict[str, int]) -> dict[str, int]:
    """Through srun, MPICH fills an allocation's nodes in this order, whichever it is given."""
    ordered = {name: hosts[name] for name in _nodes("SLURM_JOB_NODELIST") if name in hosts}
    return ordered if len(ordered) == len(hosts) else hosts


def mpiexec_settings(hosts: Collection[str]) -> dict[str, str]:
    """For its environment, in an allocation."""
    if "SLURM_JOB_NODELIST" not in os.environ:
        return {}
    # srun would otherwise wait for processors that the ranks, or the launcher's step, hold.
    settings = {"SLURM_OVERLAP": "1"}
    if hosts:  # or Intel MPI would use ssh, and place the ranks as Slurm places tasks
        settings |= {"I_MPI_HYDRA_BOOTSTRAP": "slurm", "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0"}
    if _are_local(hosts):  # Slurm knows no node of that name
        settings |= dict.fromkeys(("HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP"), "ssh")
        settings |= dict.fromkeys(("PRTE_MCA_ras", "PRTE_MCA_plm"), "^slurm")
    settings = {name: os.environ.get(name, value) for name, value in settings.items()}
    # srun starts only mpiexec's helpers. MPICH aborts if its ranks see Slurm's PMIx as well.
    # The helpers need the launcher's variables, which `sbatch --export` would withhold.
    return settings | {"SLURM_MPI_TYPE": "none", "SLURM_EXPORT_ENV": "ALL"}


def _are_local(hosts: Collection[str]) -> bool:
    return bool(hosts) and LOOPBACK.issuperset(hosts)


def check_started_once(hosts: list[Host]) -> None:
    """`hosts` are those that the user has named."""
    copies = os.environ.get("SLURM_STEP_NUM_TASKS", "1") if _in_step() else "1"
    is_typed = "SLURM_PTY_PORT" in os.environ  # of `srun --pty bash`, only one task has a terminal
    if copies != "1" and not is_typed and not _are_local([host.name for host in hosts]):
        raise ValueError(
            f"srun has started this command {copies} times, and each would start a job of its own. "
            "Leave out `srun`: the command starts the ranks on all of the allocation's nodes. "
            "For separate jobs, name `localhost` as the host"
        )


def _in_step() -> bool:
    """A script that was submitted from a step, such as `srun --pty bash`, has its variables."""
    step, job = set(_nodes("SLURM_STEP_NODELIST")), set(_nodes("SLURM_JOB_NODELIST"))
    return bool(step) and step <= job and not in_batch_script()


def _nodes(variable: str) -> list[str]:
    names = os.environ.get(variable)
    return [host.name for host in parse_host_list(names, variable)] if names else []


def _by_node(names_variable: str, counts_variable: str) -> dict[str, int]:
    """Such as `a[1-3],b` and `2(x3),1`."""
    if not (names := os.environ.get(names_variable)):
        return {}
    hosts, text = parse_host_list(names, names_variable), os.environ.get(counts_variable, "")
    runs = [_COUNT.fullmatch(part) for part in text.split(",")]
    counts = [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
    if not all(runs) or len(counts) != len(hosts):
        raise ValueError(
            f"{counts_variable}={text} does not give a count for each node of "
            f"{names_variable}={names}: name the hosts yourself"
        )
    return {host.name: count for host, count in zip(hosts, counts)}
