"""Solves a Poisson problem on 1, 2, ... of the job's ranks, with plain sums and with exact ones.

ringcoll run -n 4 scripts/examples/conjugate_gradient.py [SIDE]

Each rank has a band of the grid's rows. Only the dot products can depend on where the bands end.
"""

import hashlib
import sys

import numpy as np
from mpi4py import MPI

import ringcoll as rc


def plain_dot(x, y, comm):
    comm.Allreduce(MPI.IN_PLACE, total := np.array([np.vdot(x, y)]))
    return total[0]


def exact_dot(x, y, comm):
    return rc.exact.vdot(x, y, comm=comm)


def laplacian(u, padded, comm):
    """`padded` has room for a halo: the neighbours' rows, and zeros at the grid's edges."""
    above = comm.rank - 1 if comm.rank else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL
    padded[1:-1, 1:-1] = u
    comm.Sendrecv(padded[1], above, recvbuf=padded[-1], source=below)
    comm.Sendrecv(padded[-2], below, recvbuf=padded[0], source=above)
    return 4 * u - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]


def solve(side, dot, comm):
    """The number of iterations, and this rank's band of the solution."""
    # The source is a function of the place in the whole grid, and so the same for any bands.
    rows = np.array_split(np.arange(side), comm.size)[comm.rank]
    residual = (rows[:, None] * 7919 + np.arange(side) ** 2) % 101 / 101 - 0.5
    padded = np.zeros((len(rows) + 2, side + 2))
    u, direction = np.zeros_like(residual), residual.copy()
    square = dot(residual, residual, comm)
    goal, iterations = 1e-24 * square, 0
    while square > goal:
        image = laplacian(direction, padded, comm)
        step = square / dot(direction, image, comm)
        u += step * direction
        residual -= step * image
        previous, square = square, dot(residual, residual, comm)
        direction *= square / previous
        direction += residual
        iterations += 1
    return iterations, u


if __name__ == "__main__":
    side, world = int(sys.argv[1]) if sys.argv[1:] else 64, MPI.COMM_WORLD
    for dot in (plain_dot, exact_dot):
        for size in range(1, world.size + 1):
            if comm := world.Split(0 if world.rank < size else MPI.UNDEFINED):
                iterations, band = solve(side, dot, comm)
                digest = hashlib.sha256(rc.all_gather(band, comm=comm)).hexdigest()[:16]
                if comm.rank == 0:
                    print(f"{dot.__name__} on {size}: {iterations} iterations, solution {digest}")
                comm.Free()
            rc.barrier()
