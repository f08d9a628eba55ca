"""Starts a Python program's ranks with torchrun's variables: without_mpi.py RANKS ARGUMENT...

Unlike torchrun it needs no torch, and when a rank fails it leaves the others time to report that.
"""

import os
import subprocess
import sys
import time
import uuid

PATIENCE_SECONDS = 3


def main(size, *arguments):
    job = os.environ | {"TORCHELASTIC_RUN_ID": uuid.uuid4().hex, "WORLD_SIZE": size}
    ranks = [
        subprocess.Popen([sys.executable, *arguments], env=job | {"RANK": str(rank)})
        for rank in range(int(size))
    ]
    deadline = None
    while None in (statuses := [rank.poll() for rank in ranks]):
        if any(statuses) and time.monotonic() > (
            deadline := deadline or time.monotonic() + PATIENCE_SECONDS
        ):
            for rank in ranks:
                rank.kill()
        time.sleep(0.02)
    return any(statuses)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
