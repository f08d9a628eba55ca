"""A call that one rank began and did not finish is an error on all, and pairs with no other."""

import signal
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np
import pytest
from mpi4py import MPI

import ringcoll as rc

world = MPI.COMM_WORLD


@pytest.fixture(params=["auto", "mpi", "numpy"])
def own_ring(request, needs):
    needs(2, 4)
    settings = {"kernels": "numpy"} if request.param == "numpy" else {"link": request.param}
    ring = rc.Ring(timeout=20, **settings)
    yield ring
    rc.barrier()
    ring.close()


@contextmanager
def interrupted_after(seconds, error=KeyboardInterrupt):
    def interrupt(*_):
        raise error

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    with pytest.raises(error):
        yield
    signal.signal(signal.SIGALRM, previous)


def raising(error):
    raise error
    yield


def test_a_submit_that_fails_on_its_arguments(own_ring, rank, size):
    x, deep = np.ones(size), [1]
    for _ in range(2000):
        deep = [deep]
    failures = [
        (KeyError, lambda: {"x": x, "sizes": raising(KeyError)}),
        (KeyboardInterrupt, lambda: {"x": x, "sizes": raising(KeyboardInterrupt)}),
        (TypeError, lambda: {"x": x, "no_such_option": 1}),
        (ValueError, lambda: {"x": deep}),
    ]
    for error, arguments in failures:
        with pytest.raises(error if rank == 1 else rc.PeerError) as caught:
            given = arguments() if rank == 1 else {"x": x}
            rc.submit(rc.reduce_scatter, **given, comm=own_ring).result()
        assert rank == 1 or (caught.value.ranks, error.__name__ in str(caught.value)) == ([1], True)
        assert rc.reduce_scatter(10 * x, comm=own_ring).tolist() == [10 * size]


@pytest.mark.parametrize("calls_made", [0, 1])
def test_a_submitted_function_that_leaves_calls_out(own_ring, rank, calls_made):
    def three_calls(comm):
        for count in range(3):
            if (rank, count) == (1, calls_made):
                raise KeyError
            rc.allreduce(1, comm=comm)

    with pytest.raises(KeyError if rank == 1 else rc.PeerError):
        rc.submit(three_calls, comm=own_ring).result()
    with pytest.raises(rc.RingError, match="rank 1 was interrupted by KeyError"):
        rc.allreduce(10, comm=own_ring)


def test_submitted_functions_that_fail_in_different_steps(own_ring, rank):
    def step(number, comm):
        assert submitted.wait(10)
        if rank and number == 2:
            raise KeyError
        total = rc.allreduce(number, comm=comm)
        return total if rank or number != 1 else 1 / 0

    submitted = threading.Event()
    futures = [rc.submit(step, number, comm=own_ring) for number in range(1, 5)]
    submitted.set()
    assert all([future.exception(10) for future in futures][1:])


def test_a_submitted_function_whose_call_fails_on_every_rank(own_ring, rank, size):
    with pytest.raises(rc.PeerError if rank else TypeError):
        rc.submit(lambda comm: rc.allreduce(rank or None, comm=comm), comm=own_ring).result()
    with pytest.raises(TypeError, match="takes a function"):
        rc.submit(rc.allreduce(1, comm=own_ring), comm=own_ring)
    assert rc.allreduce(1, comm=own_ring) == size


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_in_the_queue(own_ring, rank, size, error):
    if rank:
        world.Barrier()
    earlier = [rc.submit(rc.allreduce, n, comm=own_ring) for n in (100, 1000)]
    if rank:
        with pytest.raises(rc.PeerError, match=f"rank 0 was interrupted by {error.__name__}"):
            rc.allreduce(1, comm=own_ring)
    else:
        with interrupted_after(0.1, error):
            rc.allreduce(1, comm=own_ring)
        world.Barrier()
    with pytest.raises(rc.RingError, match="broken"):
        rc.allreduce(10, comm=own_ring)
    assert [future.result() for future in earlier] == [100 * size, 1000 * size]


SMALL_CALLS = {
    "allreduce": lambda x, ring: rc.allreduce(x, out=x, comm=ring),
    "broadcast": lambda x, ring: rc.broadcast(x, out=x, comm=ring),
    "barrier": lambda x, ring: rc.barrier(ring),
}


@pytest.mark.parametrize("call", SMALL_CALLS)
def test_a_late_rank_does_not_finish_a_call_that_was_given_up(own_ring, rank, size, call):
    x = np.ones(2)
    SMALL_CALLS[call](x, own_ring)
    x[:] = rank
    if rank == size - 1:
        world.Barrier()
    expected = pytest.raises(rc.PeerError, match="rank 0 was interrupted")
    with expected if rank else interrupted_after(0.1):
        SMALL_CALLS[call](x, own_ring)
    if rank != size - 1:
        world.Barrier()
    assert (x == rank).all()


@pytest.mark.parametrize("link", ["auto", "mpi"])
def test_a_late_rank_does_not_finish_a_call_that_timed_out(rank, needs, link):
    needs(2, 3)
    with rc.Ring(link=link, timeout=0.1) as ring:
        if rank == 1:
            world.Barrier()
        with pytest.raises(rc.RingTimeoutError):
            rc.allreduce(1.0, comm=ring)
        if rank != 1:
            world.Barrier()
        rc.barrier()


def test_an_interrupted_first_call(rank, needs):
    needs(2, 3)
    comm = world.Dup()
    if rank:
        world.Barrier()
    with pytest.raises(rc.PeerError) if rank else interrupted_after(0.1):
        rc.allreduce(1, comm=comm)
    if not rank:
        world.Barrier()
    with pytest.raises(rc.RingError, match=r"never made.*KeyboardInterrupt"):
        rc.allreduce(10, comm=comm)


def test_a_first_call_with_a_bad_setting_can_be_made_again(rank, size, monkeypatch):
    comm = world.Dup()
    monkeypatch.setenv("RINGCOLL_TIMEOUT", "30" if rank else "soon")
    with pytest.raises(rc.PeerError if rank else ValueError):
        rc.allreduce(1, comm=comm)
    monkeypatch.delenv("RINGCOLL_TIMEOUT")
    assert rc.allreduce(10, comm=comm) == 10 * size
    comm.Free()


@pytest.mark.parametrize("rival", ["main thread", "another callback"])
@pytest.mark.parametrize("background", [False, True])
def test_a_callback_that_races(own_ring, rank, rival, background):
    """On rank 0 the callback's call comes first, and elsewhere its rival's does."""
    outcomes, turns = [], [threading.Event(), threading.Event()]

    def call(value, is_first):
        assert is_first or turns[0].wait(10)
        try:
            future = background and rc.submit(rc.allreduce, value, comm=own_ring)
            outcomes.append(future.result() if future else rc.allreduce(value, comm=own_ring))
        except rc.RingError as error:
            outcomes.append("done-callback" in str(error))
        turns[not is_first].set()

    rc.allreduce(0.0, comm=own_ring)
    done = rc.submit(rc.barrier, own_ring)
    done.result()
    attached = threading.Event()
    pending = rc.submit(lambda comm: attached.wait(10) and rc.barrier(comm), comm=own_ring)
    pending.add_done_callback(lambda _: call(1.0, rank == 0))
    attached.set()
    pending.result()
    if rival == "main thread":
        call(100.0, rank != 0)
    else:
        done.add_done_callback(lambda _: call(100.0, rank != 0))
    assert turns[1].wait(10) and outcomes == [True, True]
    with pytest.raises(rc.RingError, match="broken"):  # calls between the two would pair wrongly
        rc.allreduce(1.0, comm=own_ring)


@pytest.mark.parametrize("source", ["world", "rows"])
def test_a_callback_may_call_on_another_ring(own_ring, rank, size, source):
    extra = rank or rc.Ring(MPI.COMM_SELF)  # so that the ranks have made different numbers of rings
    comm, total = world.Split(rank % 2 if source == "rows" else 0), Future()
    future = rc.submit(rc.barrier, comm)
    future.add_done_callback(lambda _: total.set_result(rc.allreduce(1, comm=own_ring)))
    assert total.result(10) == size and extra
    comm.Free()


def test_a_futures_callbacks_run_in_order_and_none_ends_their_thread():
    attached, seen, last = threading.Event(), [], threading.Event()
    future = rc.submit(attached.wait, 10)
    future.add_done_callback(lambda _: (time.sleep(0.1), seen.append(1), next(raising(SystemExit))))
    attached.set()
    future.result()
    future.add_done_callback(lambda _: (seen.append(2), last.set()))
    assert last.wait(10) and seen == [1, 2]
