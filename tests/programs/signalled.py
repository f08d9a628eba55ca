"""signalled.py STATUS SECONDS: says which signals arrive, and after SIGTERM saves and exits.

Rank 0 takes SECONDS to save, and the others take none.
"""

import signal
import sys
import time

from mpi4py import MPI

rank, got = MPI.COMM_WORLD.rank, []
for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM"):
    signal.signal(getattr(signal, f"SIG{name}"), lambda number, _: got.append(number))
print("ready")

said = 0
while signal.SIGTERM not in got[:said]:
    time.sleep(0.02)
    for number in got[said:]:
        print(f"rank {rank} got {signal.Signals(number).name}")
        said += 1
time.sleep(float(sys.argv[2]) * (rank == 0))
print(f"rank {rank} saved after", *sorted(signal.Signals(number).name for number in got))
sys.exit(int(sys.argv[1]))
