"""Times rivals in turn, so that a noisy machine treats them alike.

The comparison with Horovod loads this file by itself, on Python 3.9.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_MOST_CALLS_PER_SAMPLE = 5000


def race(
    rivals: Mapping[str, Callable[[], Any]], samples: int = 15, sample_seconds: float = 0.004
) -> dict[str, float]:
    """Median seconds per call. A sample is a batch of calls, timed on the slowest rank."""
    calls = {}
    for name, rival in rivals.items():
        _sample(rival, 2)
        calls[name] = 1
        while calls[name] < _MOST_CALLS_PER_SAMPLE:
            if _sample(rival, calls[name]) * calls[name] >= sample_seconds / 2:
                break
            calls[name] *= 2
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(samples):
        for name, rival in rivals.items():
            rival()  # the previous rival has left the cache in its own state
            times[name].append(_sample(rival, calls[name]))
    return {name: statistics.median(each) for name, each in times.items()}


def _sample(rival: Callable[[], Any], calls: int) -> float:
    from mpi4py import MPI

    MPI.COMM_WORLD.Barrier()
    start = time.perf_counter()
    for _ in range(calls):
        rival()
    return float(MPI.COMM_WORLD.allreduce((time.perf_counter() - start) / calls, MPI.MAX))
