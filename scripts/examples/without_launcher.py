"""A ring of processes that multiprocessing starts, with no MPI: python without_launcher.py"""

import multiprocessing
import sys
import tempfile

import numpy as np

import ringcoll as rc

SIZE = 3


def work(folder, rank):
    with rc.Ring.from_store(folder, rank, SIZE) as ring:
        total = rc.allreduce(np.full(4, rank + 1.0), comm=ring)
    if rank == 0:
        print(f"{SIZE} processes, total {total[0]}")


if __name__ == "__main__":
    context = multiprocessing.get_context(*sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=work, args=(folder, rank)) for rank in range(SIZE)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    sys.exit(any(process.exitcode for process in processes))
