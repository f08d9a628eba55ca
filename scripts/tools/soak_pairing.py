"""One rank of a soak job that catches its faults and goes on: soak_pairing.py SEED FAULTS

Each value carries its step's number, so a call that pairs with another gives a wrong result.
"""

import itertools
import random
import signal
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress

import numpy as np

import ringcoll as rc

STEPS = 10
# With their weights. A timeout takes half a second.
FAULTS = {"interrupt": 12, "argument": 2, "snapshot": 2, "keyword": 1, "function": 2, "timeout": 1}
RING_SURVIVES = ("argument", "snapshot", "keyword")
rank, size = rc.rank(), rc.size()


class Injected(Exception):
    pass


class Interrupter:
    """Raises inside a call. Before that, the program itself would have skipped the call."""

    def __init__(self):
        self.error, self.fired = None, False
        signal.signal(signal.SIGALRM, self._handle)

    def arm(self, error, seconds):
        self.error, self.fired = error, False
        signal.setitimer(signal.ITIMER_REAL, seconds)

    def _handle(self, _, frame):
        modules = {each.f_globals["__name__"] for each, _ in traceback.walk_stack(frame)}
        inner = {name for name in modules if name.startswith("ringcoll.")}
        if self.error and inner - {"ringcoll._api", "ringcoll._ring"}:
            error, self.error, self.fired = self.error, None, True
            raise error
        signal.setitimer(signal.ITIMER_REAL, 1e-4 if self.error else 0)


def call_for(draw, step):
    """A collective, its input and its right result."""
    x = np.full(size * draw.choice([1, 1, 300, 40_000]), step)
    return draw.choice(
        [
            (rc.allreduce, x, x * size),
            (rc.allreduce, step, step * size),
            (rc.allreduce, step << 70, (step << 70) * size),
            (rc.broadcast, x + rank, x),
            (rc.all_gather, x, np.tile(x, size)),
            (rc.reduce_scatter, x, x[::size] * size),
            (rc.grouped_allreduce, [x, x + 1], [x * size, (x + 1) * size]),
        ]
    )


def failing_sizes():
    raise Injected
    yield


def make_call(collective, x, ring, way, fault):
    if fault == "timeout":
        time.sleep(0.5)
    elif fault == "argument":
        x = object()
    elif fault == "snapshot":
        return rc.submit(collective, x, sizes=failing_sizes(), comm=ring)
    elif fault == "keyword":
        return rc.submit(collective, x, no_such_option=1, comm=ring)
    elif fault == "function":
        return rc.submit(lambda comm: collective(next(failing_sizes()), comm=comm), comm=ring)
    if way == "blocking":
        return collective(x, comm=ring)
    future = rc.submit(collective, x, comm=ring)
    if way == "awaited":
        with suppress(Injected, KeyboardInterrupt):  # the call goes on, or has failed
            future.result()
    return future


def run_round(draw, first_step, interrupter):
    """The fault, whether it happened, and what went wrong."""
    (fault,) = draw.choices(list(FAULTS), FAULTS.values())
    culprit, faulty_step = draw.randrange(size), draw.randrange(STEPS - 1)
    error, seconds = draw.choice([Injected, KeyboardInterrupt]), draw.uniform(1e-5, 3e-3)
    ring = rc.Ring(timeout=0.05 if fault == "timeout" else 20, segment_bytes=1 << 15)
    outcomes, problems = [], []
    interrupter.arm(error, seconds if (fault, culprit) == ("interrupt", rank) else 0)
    for index in range(STEPS):
        collective, x, right = call_for(draw, first_step + index)
        way = [draw.choice(["blocking", "submitted", "awaited"]) for _ in range(size)][rank]
        is_faulty = (index, rank) == (faulty_step, culprit)
        try:
            outcome = make_call(collective, x, ring, way, fault if is_faulty else None)
        except (Exception, KeyboardInterrupt) as raised:
            outcome = raised
        outcomes.append((outcome, right))
    fired = interrupter.fired
    interrupter.arm(None, 0)

    for index, (outcome, right) in enumerate(outcomes):
        if isinstance(outcome, Future):
            outcome = outcome.exception(30) or outcome.result()
        if not isinstance(outcome, BaseException):
            if not np.array_equal(outcome, right):
                problems.append(f"step {index} gave a WRONG result")
            elif index == faulty_step and fault not in ("interrupt", "timeout"):
                problems.append(f"step {index} succeeded without rank {culprit}")
        elif fault in RING_SURVIVES and index != faulty_step:
            problems.append(f"step {index} raised {outcome!r}")
        elif fault != "timeout" and isinstance(outcome, rc.RingTimeoutError):
            problems.append(f"step {index} was never told: {outcome}")
    ring.close()
    failed = any(isinstance(outcome, BaseException) for outcome, _ in outcomes)
    happened = {"interrupt": fired, "timeout": failed}.get(fault, True)
    return fault, rc.allreduce(bool(happened)) > 0, problems


def main(seed, faults):
    draw, interrupter, counts, bad = random.Random(seed), Interrupter(), Counter(), 0
    for number in itertools.count():
        if counts.total() == faults:
            break
        fault, happened, problems = run_round(draw, 1 + number * STEPS, interrupter)
        counts[fault] += happened
        bad += len(problems)
        for problem in problems:
            print(f"seed {seed}, round {number}, {fault}, rank {rank}: {problem}", flush=True)
    if not rank:
        print("CAUGHT", *(f"{fault}={count}" for fault, count in counts.items()))
    return bool(bad)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
