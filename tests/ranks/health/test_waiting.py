"""Late ranks, broken rings and threads, within one job."""

import os
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mpi4py import MPI

import ringcoll as rc

world = MPI.COMM_WORLD
LATE = [[0], [1], [3], [1, 2]]


@pytest.fixture(autouse=True, params=["auto", "mpi"])
def on_four_ranks_and_each_link(needs, request, monkeypatch):
    needs(4, 4)
    rc.barrier()
    monkeypatch.setenv("RINGCOLL_LINK", request.param)


def wait_for_word(sender):
    while not world.iprobe(sender):
        time.sleep(0.01)
    world.recv(source=sender)


def release(ranks):
    for each in ranks:
        world.send(None, each)


@pytest.mark.parametrize("late", LATE, ids=str)
def test_one_warning_names_the_late_ranks(rank, caplog, late):
    with rc.Ring(warn_after=0.1) as ring:
        time.sleep(1 if rank in late else 0)
        assert rc.allreduce(1, name="loss", comm=ring) == 4
    who = f"ranks? {', '.join(map(str, late))} ha(s|ve) not arrived"
    if rank not in late:
        (record,) = caplog.records
        assert (record.name, record.levelname) == ("ringcoll", "WARNING")
        assert re.fullmatch(rf"allreduce 'loss' at .*test_waiting.py:\d+ .*: {who}", record.message)


@pytest.mark.parametrize("late", LATE, ids=str)
def test_a_timeout_breaks_the_ring_and_nothing_is_written_later(rank, late):
    x, punctual = np.ones(500_000), min(set(range(4)) - set(late))
    with rc.Ring(timeout=0.3) as ring:
        if rank in late:
            wait_for_word(punctual)
        with pytest.raises(rc.RingTimeoutError) as caught:
            rc.allreduce(x, out=x, comm=ring)
        assert caught.value.ranks == late
        x[:] = -1
        release(late if rank == punctual else [])
        with pytest.raises(rc.RingError, match=r"broken.*timed out") as caught:
            rc.barrier(ring)
        assert caught.value.ranks == late
        rc.barrier()
        world.Barrier()
    assert (x == -1).all()


@pytest.mark.parametrize("culprit", [0, 1, 3])
def test_an_exception_inside_a_call_tells_the_others(rank, culprit):
    def interrupt(*_):
        with pytest.raises(rc.RingError, match="already inside"):
            rc.barrier(ring)
        raise ZeroDivisionError("in a handler")

    x = np.ones(100_000)
    with rc.Ring() as ring:
        rc.allreduce(x, comm=ring)
        if rank == culprit:
            previous = signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(ZeroDivisionError):
                rc.allreduce(x, comm=ring)
            signal.signal(signal.SIGALRM, previous)
            release(set(range(4)) - {rank})
        else:
            wait_for_word(culprit)
            with pytest.raises(rc.PeerError, match="in a handler") as caught:
                rc.allreduce(x, comm=ring)
            assert caught.value.ranks == [culprit]
        with pytest.raises(rc.RingError, match="broken"):
            rc.allreduce(x, comm=ring)


def test_freeing_a_communicator_that_others_still_use(rank):
    comm = world.Dup()
    rc.barrier(comm)
    if rank != 2:
        with pytest.raises(rc.PeerError, match="rank 2 closed the ring"):
            rc.barrier(comm)
    comm.Free()


def test_a_break_in_a_later_call_lets_the_earlier_one_finish(rank):
    """Rank 2 holds up a broadcast on its way to rank 3, until ranks 0 and 1 have moved on."""
    previous = signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.6))
    with rc.Ring(segment_bytes=64) as ring:
        signal.setitimer(signal.ITIMER_REAL, 0.1 if rank == 2 else 0)
        time.sleep(0.2 if rank == 0 else 0)
        assert (rc.broadcast(np.full(16, rank + 5), comm=ring) == 5).all()
        if rank != 1:
            with pytest.raises(rc.PeerError, match="rank 1 closed the ring"):
                rc.barrier(ring)
    signal.signal(signal.SIGALRM, previous)


def test_crowded_ranks_leave_their_cores_idle_while_they_wait(rank):
    if os.cpu_count() >= 4:
        pytest.skip("needs more ranks than cores")
    ring, readings = rc.Ring(), []
    for delay in (1, 2):
        threading.Timer(delay, lambda: readings.append(time.process_time())).start()
    time.sleep(2.2 if rank == 0 else 0)
    rc.barrier(ring)
    assert readings[1] - readings[0] < 0.05


def test_threads_on_separate_rings(rank):
    def work(ring, value):
        return {rc.allreduce(np.full(n, value), comm=ring)[-1] for n in (1, 70_000) * 20}

    with rc.Ring() as first, rc.Ring() as second, ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, (first, second), (1, 10))) == [{4}, {40}]


def test_threads_on_one_ring_take_turns():
    with rc.Ring() as ring, ThreadPoolExecutor(3) as pool:
        totals = pool.map(lambda _: rc.allreduce(np.ones(70_000), comm=ring).sum(), range(60))
        assert set(totals) == {280_000}
