"""Many checked calls of mixed sizes and shapes, with random delays. Memory must stay flat.

ringcoll run -n 4 scripts/tools/soak_calls.py --calls 10000000
"""

import argparse
import os
import random
import sys
import time
from pathlib import Path

import numpy as np

import ringcoll as rc

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--calls", type=int, default=1_000_000)
parser.add_argument("--shapes", type=int, default=10_000, help="how many are each used once")
options = parser.parse_args()
rank, size = rc.rank(), rc.size()
shared, own = random.Random(0), random.Random(rank + 1)

# Each call takes its input from a different place in this, so a stale segment would show.
LONGEST, STARTS = 400_000 * size, 4096
ramp = np.arange(LONGEST + STARTS, dtype=np.int32)
inputs, totals = ramp * (rank + 1), ramp * sum(range(1, size + 1))
out = np.empty(LONGEST, np.int32)
SHARES, WEIGHTS = [1, 3, 16, 250, 3000, 40_000, 400_000], [5000, 5000, 5000, 2000, 300, 20, 1]


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def is_right(step, share):
    start, count = step % STARTS, share * size
    x, total = inputs[start : start + count], totals[start : start + count]
    mine = total[rank * share : (rank + 1) * share]
    if step % 4 == 0:
        return rc.reduce_scatter(x, out=out[:share]).tobytes() == mine.tobytes()
    if step % 4 == 1:
        return rc.all_gather(mine, out=out[:count]).tobytes() == total.tobytes()
    return rc.allreduce(x, out=out[:count] if step & 1 else None).tobytes() == total.tobytes()


wrong, readings, rounds = 0, [], 10
for turn in range(rounds):
    shares = shared.choices(SHARES, WEIGHTS, k=options.calls // rounds)
    new_shapes = options.shapes // rounds
    shares += range(turn * new_shapes + 1, (turn + 1) * new_shapes + 1)
    for step, share in enumerate(shares):
        if own.random() < 0.0005:
            time.sleep(own.random() / 1000)
        wrong += not is_right(step, share)
    readings.append(resident_mib())

# The caches fill and empty as new shapes come, so compare their peaks.
growth = max(readings[rounds // 2 :]) - max(readings[: rounds // 2])
wrong, growth = rc.allreduce(wrong), rc.allreduce(growth, op=rc.Max)
if rank == 0:
    print(
        f"{options.calls} calls and {options.shapes} shapes on {size} ranks: {wrong} wrong, "
        f"memory grew by {growth:.1f} MiB in the second half"
    )
sys.exit(wrong > 0 or growth > 8)
