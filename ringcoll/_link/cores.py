"""How many cores there are to share, counting affinity and cgroup quotas."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py import MPI


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def quota_cores(root: Path = Path("/")) -> float:
    """The tightest CPU quota on this process's cgroup or one above it, in cores."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return math.inf
    quotas = [math.inf]
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            # No file, "max" and -1 all mean no quota.
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def usable_cores(host: MPI.Comm | None = None) -> float:
    """For this process, or for all ranks of `host` together: each may be bound to its own."""
    cpus = allowed_cpus() if host is None else set().union(*host.allgather(allowed_cpus()))
    return min(len(cpus), quota_cores())
