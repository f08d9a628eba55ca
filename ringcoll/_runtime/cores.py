"""How many cores there are to share, counting affinity and cgroup quotas.

_launch/rank.py runs without site-packages, so this imports only the standard library.
"""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cgroup_limits(
    controller: str, version_1: tuple[str, ...], version_2: str, root: Path = Path("/")
) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        files = version_1 if controllers else (version_2,)
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            folder = root / "sys/fs/cgroup" / (controller if controllers else "") / level
            with suppress(OSError, ValueError):  # no file and "max" both mean no limit
                yield [int(word) for file in files for word in (folder / file).read_text().split()]


def quota_cores(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores."""
    limits = cgroup_limits("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max", root)
    return min((quota / period for quota, period in limits if quota > 0), default=math.inf)


def usable_cores() -> float:
    return min(len(allowed_cpus()), quota_cores())
