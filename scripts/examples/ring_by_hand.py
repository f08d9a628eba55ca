"""The ring allreduce in plain mpi4py and NumPy. It gives the same bits as ringcoll.allreduce.

ringcoll run -n 4 scripts/examples/ring_by_hand.py
"""

import numpy as np
from mpi4py import MPI


def ring_allreduce(x, comm=MPI.COMM_WORLD):
    rank, size = comm.rank, comm.size
    left, right = (rank - 1) % size, (rank + 1) % size
    total = x.flatten()
    chunks = np.array_split(total, size)  # views, one for each rank

    def behind(places):
        return chunks[(rank - places) % size]

    # Reduce-scatter: chunk c starts to the right of rank c, and gains a term at each stop.
    for hop in range(1, size):
        chunk = behind(hop + 1)
        partial_sum = np.empty_like(chunk)
        comm.Sendrecv(behind(hop), right, recvbuf=partial_sum, source=left)
        np.add(partial_sum, chunk, out=chunk)

    # All-gather: rank c now has the whole sum of chunk c, which goes round once more.
    for hop in range(size - 1):
        comm.Sendrecv(behind(hop), right, recvbuf=behind(hop + 1), source=left)

    return total.reshape(x.shape)


if __name__ == "__main__":
    world = MPI.COMM_WORLD
    x = np.arange(6.0) + 10 * world.rank
    print(f"rank {world.rank}: {x} -> {ring_allreduce(x)}")
