"""slow_rank.py SCENARIO: rank 2 of 4 keeps the others waiting."""

import os
import signal
import sys
import time

scenario = sys.argv[1]
if scenario == "late":  # clocks that are hours apart, as on hosts that nobody has set
    wall_clock = time.time
    time.time = lambda: wall_clock() + 3600 * int(os.environ["RANK"])

from mpi4py import MPI  # noqa: E402

import ringcoll as rc  # noqa: E402

rank = rc.rank()
half = MPI.COMM_WORLD.Split(rank // 2, -rank)
rc.barrier(half)
rc.allreduce(1, name="warm")
time.sleep(1.0 * (rank == 2))
if scenario == "late":
    before = rc.stats().wait_seconds
    future = rc.submit(rc.allreduce, 1, name='the "late" one\n')
    rc.allreduce(1, name="queued")
    assert future.result() == 4
    print(f"rank {rank} waited {rc.stats().wait_seconds - before} on {rc.stats().link}")
    time.sleep(0.5 * (rank != 0))  # so only rank 0 waits, for the other rank of its half
    rc.allreduce(1, comm=half, name="half")
    rc.submit(rc.allreduce, 1, name="at exit")
else:
    if rank == 2 and scenario == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2 and scenario == "raises":
        raise KeyError("gone")
    time.sleep(60 * (rank == 2))
    rc.allreduce(1, name="stuck")
