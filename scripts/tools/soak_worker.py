"""One rank of a soak job: checked calls of mixed sizes, until a planned fault ends them.

soak_worker.py SEED FAULT CULPRIT
"""

import os
import random
import signal
import sys
import threading

import numpy as np

import ringcoll as rc

seed, fault, culprit = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
rank, size = rc.rank(), rc.size()
draw = random.Random(seed)


def say(text):
    os.write(1, f"{text}\n".encode())


def fail(*_):
    if fault == "exit":
        sys.exit(0)
    raise ZeroDivisionError("injected")


def checked_call(step, mismatch):
    count = size * draw.choice([1, 50, 5000, 300_000])
    ramp = np.arange(count + size * (mismatch and rank == culprit)) + step
    x, total = ramp + rank, ramp * size + sum(range(size))
    kind = draw.randrange(4)
    if kind == 0:
        result, expected = rc.reduce_scatter(x), np.split(total, size)[rank]
    elif kind == 1:
        result, expected = rc.broadcast(x, step % size), ramp + step % size
    elif kind == 2:
        result, expected = np.concatenate(rc.grouped_allreduce([x[:3], x[3:]])), total
    else:
        result, expected = rc.allreduce(x, out=x), total
    if mismatch or not np.array_equal(result, expected):
        say(f"WRONG result on rank {rank} at step {step}")


rc.barrier()
delay, mismatch_step = draw.uniform(0.001, 0.2), draw.randrange(30)
if rank == culprit and fault in ("exception", "exit"):
    signal.signal(signal.SIGALRM, fail)
    signal.setitimer(signal.ITIMER_REAL, delay)
elif rank == culprit and fault in ("stop", "kill"):
    number = signal.SIGSTOP if fault == "stop" else signal.SIGKILL
    threading.Timer(delay, os.kill, (os.getpid(), number)).start()
say("STARTED")

for step in range(60 if fault == "mismatch" else sys.maxsize):
    try:
        checked_call(step, fault == "mismatch" and step == mismatch_step)
    except rc.RingError as error:
        say(f"BLAME {rank} {type(error).__name__} {error.ranks}")
        if not isinstance(error, rc.MismatchError):
            raise
