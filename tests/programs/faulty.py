"""faulty.py FAULT CULPRIT WHEN: one rank fails, and the others report what they saw as JSON."""

import json
import os
import signal
import sys
import threading
import time

import numpy as np
from mpi4py import MPI

import ringcoll as rc

fault, culprit, when = sys.argv[1], int(sys.argv[2]), sys.argv[3]
rank = rc.rank()


def report(**facts):
    os.write(1, f"{json.dumps({'rank': rank, 'time': time.time(), **facts})}\n".encode())


def fail():
    report(failing=True)
    if fault == "raise":
        raise KeyError("the first error")
    if fault in ("exit0", "exit3"):
        sys.exit(int(fault[-1]))
    if fault == "finalize":
        MPI.Finalize()
    if fault in ("SIGKILL", "SIGSTOP"):
        os.kill(os.getpid(), getattr(signal, fault))
    if fault == "sleep":
        time.sleep(60)


def fail_once_written(x):
    while x[0] == 1:
        time.sleep(0.0001)
    fail()


x = np.ones(16_000_000 if when == "transfer" else 3, np.float32)
comm = None if when == "first" else rc.Ring(segment_bytes=128)
if rank == culprit and when != "transfer":
    fail()
else:
    if rank == culprit:
        threading.Thread(target=fail_once_written, args=(x,), daemon=True).start()
    try:
        rc.allreduce(x, out=x, name="grads", comm=comm)
    except rc.RingError as error:
        report(error=type(error).__name__, ranks=error.ranks, message=str(error))
        raise
