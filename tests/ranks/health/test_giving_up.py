"""A sender gives up while its array is still to be read."""

import signal
import time

import numpy as np
import pytest
from mpi4py import MPI

import ringcoll as rc


@pytest.mark.parametrize("way", ["single-copy", "shared-array", "mpi-link"])
@pytest.mark.parametrize("kernels", ["auto", "numpy"])
def test_the_reader_gets_an_error_and_not_what_was_written_later(rank, needs, way, kernels):
    needs(2)
    count, pair = 60_000, MPI.COMM_WORLD.Split(rank // 2)
    settings = {"single-copy": {"single_copy": "always"}, "mpi-link": {"link": "mpi"}}.get(way, {})
    try:
        ring = rc.Ring(pair, kernels=kernels if pair.rank else "auto", **settings)
    except rc.RingError as error:
        pytest.skip(str(error))
    x = rc.empty(count, comm=ring) if way == "shared-array" else np.empty(count)
    x[:] = 1

    def until_the_sender_has_changed_its_array(*_):
        pair.send(None, 0)
        pair.recv(source=0)

    def give_up(*_):
        raise ZeroDivisionError

    previous = signal.signal(signal.SIGALRM, until_the_sender_has_changed_its_array)
    if pair.rank == 1:  # it opens the call, and is then held up
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(rc.PeerError, match="rank 0 was interrupted") as caught:
            rc.broadcast(x, comm=ring)
        assert caught.value.ranks == [0]
    elif pair.size == 2:
        signal.signal(signal.SIGALRM, give_up)
        pair.recv(source=1)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(ZeroDivisionError):
            rc.broadcast(x, comm=ring)
        x[:] = -1
        time.sleep(0.05)
        pair.send(None, 1)
    signal.signal(signal.SIGALRM, previous)
    ring.close()
    pair.Free()
    rc.barrier()
