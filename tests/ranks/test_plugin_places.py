import threading
import time

import pytest
from mpi4py import MPI

import ringcoll as rc
from ringcoll._pytest.stacks import main_place

world = MPI.COMM_WORLD


@pytest.mark.parametrize("in_mpi", [False, True])
def test_a_waiting_ranks_place_stays_the_same(rank, needs, in_mpi):
    """Or it would never count as stuck."""
    needs(2, 3)
    places = []

    def look():
        while f"{'world.B' if in_mpi else 'rc.b'}arrier()" not in main_place().stack:
            time.sleep(0.01)
        time.sleep(0.1)
        for _ in range(200):
            places.append(main_place())
            time.sleep(0.001)
        world.send(None, 1)

    rc.barrier()
    if rank == 0:
        (thread := threading.Thread(target=look)).start()
    if rank == 1:
        world.recv(source=0)
    if in_mpi:
        world.Barrier()
    else:
        rc.barrier()
    if rank == 0:
        thread.join()
        assert [place[2:] for place in set(places)] == [(in_mpi, not in_mpi)]
