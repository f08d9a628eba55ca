"""Times rivals in turn, so that a noisy machine treats them alike.

The comparison with Horovod loads this file by itself, on Python 3.9.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from itertools import repeat
from time import perf_counter
from typing import Any

Timed = Callable[[], Any]

# From this size an input is rewritten before each call, or its readers find it in their own caches.
REWRITE_BYTES = 16 << 10
_WARM_UP_SAMPLES = 2


def race(
    rivals: Mapping[str, Timed],
    samples: int = 15,
    sample_seconds: float = 0.003,
    *,
    rewrite: Timed | None = None,
    barriers: bool = False,
    most_calls: int = 100_000,
) -> dict[str, float]:
    """Median seconds per call. A sample is the mean of several calls, on the slowest rank.

    Before each call and outside the timing come `rewrite`, and then a barrier if `barriers` is set.
    `most_calls` limits each rival's calls in all samples together.
    """
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    untimed: list[Timed] = [rewrite] if rewrite else []
    untimed += [world.Barrier] if barriers else []

    most_per_sample = max(most_calls // (_WARM_UP_SAMPLES + samples) - 1, 1)
    calls = dict.fromkeys(rivals, 1)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(_WARM_UP_SAMPLES + samples):
        for name, rival in rivals.items():
            if calls[name] > 1:
                rival()  # the previous rival has left the cache in its own state
            world.Barrier()
            start, count = perf_counter(), calls[name]
            timed = _time_each(rival, count, untimed) if untimed else _time_all(rival, count)
            timed, elapsed = map(max, zip(*world.allgather((timed, perf_counter() - start))))
            times[name].append(timed / count)
            # The count only grows, so that one disturbed sample does not shorten the others.
            fitting = int(count * sample_seconds / elapsed)
            calls[name] = min(max(count, fitting), most_per_sample)
    return {name: statistics.median(each[_WARM_UP_SAMPLES:]) for name, each in times.items()}


def _time_all(rival: Timed, calls: int) -> float:
    start = perf_counter()
    for _ in repeat(None, calls):
        rival()
    return perf_counter() - start


def _time_each(rival: Timed, calls: int, untimed: list[Timed]) -> float:
    seconds, now = 0.0, perf_counter
    for _ in repeat(None, calls):
        for prepare in untimed:
            prepare()
        start = now()
        rival()
        seconds += now() - start
    return seconds
