"""How many cores there are to share, counting affinity and cgroup quotas.

_launch/rank.py loads this file by itself, so it imports only the standard library.
"""

import math
import os
from contextlib import suppress
from pathlib import Path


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


def usable_cores() -> float:
    return min(len(allowed_cpus()), quota_cores())
