"""Allreduce across pretend hosts, beside MPI's own and the ring's bound."""

import argparse
import time
from pathlib import Path

import numpy as np
from mpi4py import MPI

import ringcoll as rc
from ringcoll._bench.report import size_text
from ringcoll._bench.timing import race

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--megabits", type=int, default=1000, help="the links' rate, per second")
parser.add_argument("--sizes", type=int, nargs="+", default=[16, 1 << 20, 32 << 20])
options = parser.parse_args()
world = MPI.COMM_WORLD


def interface_bytes():
    rc.barrier()
    time.sleep(0.1)
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def measure(size):
    x, ours, theirs = (np.full(size // 4, world.rank + 1, np.float32) for _ in range(3))
    rivals = {"ours": lambda: rc.allreduce(x, out=ours), "MPI": lambda: world.Allreduce(x, theirs)}
    seconds = race(rivals, samples=7, sample_seconds=0.05)
    assert (ours == theirs).all() and (ours == sum(range(1, world.size + 1))).all()
    before = interface_bytes()
    rivals["ours"]()
    sent = rc.allreduce(interface_bytes() - before, op=rc.Max)
    bound_bytes = 2 * (world.size - 1) / world.size * size
    bound = bound_bytes * 8 / (options.megabits * 1e6)
    line = f"{size_text(size)}: " + ", ".join(f"{k} {v * 1e3:.3f} ms" for k, v in seconds.items())
    if size >= 1 << 20:
        line += f", {bound / seconds['ours']:.1%} of the bound, {sent / bound_bytes:.3f}x its bytes"
    if world.rank == 0:
        print(f"{world.size} ranks, {line}", flush=True)


for size in options.sizes:
    measure(size)
