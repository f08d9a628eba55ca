import asyncio
import gc
import itertools
import re
import sys
import threading
import time
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import pytest
from mpi4py import MPI

import ringcoll as rc


def test_calls_run_in_the_order_they_were_made(ring, rank, size):
    x = np.ones(300)
    futures = [rc.submit(rc.allreduce, x, out=x, comm=ring, name=str(n)) for n in range(3)]
    if rank % 2:  # ranks need not agree on what runs in the background
        total = rc.submit(rc.allreduce, x, comm=ring).result()
    else:
        total = rc.allreduce(x, comm=ring)
    assert (total == size**4).all()
    assert all(isinstance(future, Future) and future.result() is x for future in futures)
    assert rc.submit(rc.barrier, ring).result() is None


def test_it_returns_before_the_others_arrive(rank, size, needs):
    needs(2)
    with rc.Ring() as ring:
        if rank == 0:
            future = rc.submit(rc.allreduce, 1, comm=ring)
            time.sleep(0.05)
            assert not future.done() and not future.cancel()
        rc.barrier()
        assert (future.result() if rank == 0 else rc.allreduce(1, comm=ring)) == size


def test_errors_arrive_through_the_future(rank, size, needs):
    needs(2)
    failed, next_one = rc.submit(rc.allreduce, np.ones(1 + rank)), rc.submit(rc.allreduce, 1)
    with pytest.raises(rc.MismatchError):
        failed.result()
    assert next_one.result() == size


def test_a_warning_names_the_submitting_line(rank, needs, caplog):
    needs(2, 2)
    with rc.Ring(warn_after=0.1) as ring:
        time.sleep(0.7 * rank)
        future = rc.submit(rc.barrier, comm=ring)
    assert future.done()
    assert rank or "test_submit.py" in caplog.text


@contextmanager
def held_up(rank):
    """The other ranks go through this block only after rank 0 has."""
    if rank:
        rc.barrier()
    yield
    if not rank:
        rc.barrier()


@pytest.fixture
def own_ring():
    with rc.Ring(timeout=30) as ring:
        yield ring


@pytest.mark.parametrize("queued", [False, True])
def test_a_group_is_kept_as_it_was(own_ring, rank, size, queued):
    for _ in range(2):  # the second time, the call is a repeat
        arrays = [np.ones(100_000) for _ in range(3)]
        bucket, doomed = list(arrays), [np.ones(100_000) for _ in range(3)]
        with held_up(rank):
            futures = [
                rc.submit(rc.grouped_allreduce, xs, out=xs, comm=own_ring)
                for xs in ([bucket, doomed] if queued else [doomed, bucket])
            ]
            time.sleep(0.05)
            bucket.clear()
            doomed.clear()
            gc.collect()
        assert futures[not queued].result() is bucket
        assert all((x == size).all() for x in arrays)


def test_every_kind_of_argument_is_kept_as_it_was(own_ring, rank, size):
    table, nested, x = {"a": np.ones(2)}, [[1, 2]], np.ones(2 * size)
    sizes, array_of_sizes, root = [2] * size, np.full(size, 2), np.array(0)
    with held_up(rank):
        rc.submit(rc.barrier, own_ring)
        futures = [
            rc.submit(rc.grouped_allreduce, xs=table, comm=own_ring),
            rc.submit(partial(rc.allreduce, comm=own_ring), nested),
            rc.submit(rc.reduce_scatter, x, sizes=sizes, comm=own_ring),
            rc.submit(rc.reduce_scatter, x, sizes=array_of_sizes, comm=own_ring),
            rc.submit(rc.broadcast, rank, root, comm=own_ring),
        ]
        table["a"], nested[0][0], sizes[0], array_of_sizes[0], root[()] = None, 9, 9, 9, 99
        x.resize((2, size), refcheck=False)
    results = [future.result() for future in futures]
    assert results[0]["a"].tolist() == results[2].tolist() == results[3].tolist() == [size] * 2
    assert (results[1].tolist(), results[4]) == ([[size, 2 * size]], 0)


def test_a_group_cleared_by_another_thread_during_a_blocking_call(rank, size):
    with rc.Ring() as ring:
        for late in (0, 0.2):
            xs = [np.ones(300_000) for _ in range(3)]
            timer = threading.Timer(0.1, xs.clear if late and not rank else int)
            timer.start()
            time.sleep(late * bool(rank))
            results = rc.grouped_allreduce(xs, comm=ring)
            timer.join()
            assert len(results) == 3 and all((x == size).all() for x in results)


@pytest.mark.parametrize("background", [False, True])
def test_a_call_in_a_callback_comes_after_those_already_queued(own_ring, rank, size, background):
    last = Future()

    def callback(_):
        call = partial(rc.allreduce, 100.0, comm=own_ring)
        last.set_result(rc.submit(call).result() if background else call())

    with held_up(rank):
        first, second = (rc.submit(rc.allreduce, x, comm=own_ring) for x in (1.0, 10.0))
        if rank:
            second.result()
        first.add_done_callback(callback)
    assert (second.result(20), last.result(20)) == (10 * size, 100 * size)


def test_a_callback_cannot_block_the_queue(own_ring, rank, size, needs):
    needs(2)
    go, seen = threading.Event(), []
    with held_up(rank):
        first, second = (rc.submit(rc.allreduce, x, comm=own_ring) for x in (1, 10))
        if not rank:
            first.add_done_callback(lambda _: 1 / 0)
            first.add_done_callback(lambda _: seen.append((second.result(10), go.wait(10))))
    assert rc.allreduce(100, comm=own_ring) == 100 * size
    go.set()
    deadline = time.monotonic() + 20
    while not rank and not seen and time.monotonic() < deadline:
        time.sleep(0.01)
    assert rank or seen == [(10 * size, True)]


def test_the_standard_library_can_wait_for_the_futures(size):
    async def awaited():
        return await asyncio.wrap_future(rc.submit(rc.allreduce, 1))

    futures = [rc.submit(rc.allreduce, n) for n in range(5)]
    assert sorted(each.result() for each in as_completed(futures, 20)) == [
        n * size for n in range(5)
    ]
    done = wait([rc.submit(rc.barrier), rc.submit(rc.allreduce, "text")], 20).done
    assert {type(each.exception()) for each in done} == {type(None), TypeError}
    assert asyncio.run(awaited()) == size


def test_a_wait_with_a_timeout_leaves_the_call_running(own_ring, rank, size, needs):
    needs(2)
    with held_up(rank):
        future = rc.submit(rc.allreduce, 1, comm=own_ring)
        if not rank:
            with pytest.raises(TimeoutError):
                future.result(0.05)
    assert future.exception() is None and future.result() == size


@pytest.mark.parametrize("link", ["auto", "mpi"])
def test_closing_fails_the_pending_calls_at_once(rank, needs, link):
    needs(2)
    ring, x = rc.Ring(link=link, timeout=100), np.ones(100_000)
    if not rank:
        futures = [rc.submit(rc.allreduce, x, out=x, comm=ring) for _ in range(2)]
        time.sleep(0.05)
        ring.close()
        for future in futures:
            with pytest.raises(rc.RingError, match="closed"):
                future.result(10)
    rc.barrier()
    if rank:
        with pytest.raises(rc.PeerError, match="rank 0 closed the ring"):
            rc.allreduce(x, comm=ring)
    rc.barrier()
    assert (x == 1).all()


def test_an_exception_in_a_with_block_does_not_wait_for_pending_calls(rank, needs):
    needs(2)
    with pytest.raises(KeyError), rc.Ring(timeout=100) as ring:
        future = None if rank else rc.submit(rc.barrier, ring)
        if rank:
            rc.barrier()
        raise KeyError
    if not rank:
        rc.barrier()
        assert "closed" in str(future.exception(10))


def test_a_submit_that_races_close_ends():
    """The ring is closed at each moment of `submit` in turn."""

    def close_at_the_moment(*_):
        if next(moments) == moment:
            closer.start()
            closer.join()
            time.sleep(0.01)  # for the ring's thread to end

    for moment in itertools.count():
        ring, moments, future = rc.Ring(MPI.COMM_SELF), itertools.count(), None
        closer = threading.Thread(target=ring.close)
        rc.submit(rc.barrier, ring).result(10)
        sys.setprofile(close_at_the_moment)
        with suppress(rc.RingError):
            future = rc.submit(rc.barrier, ring)
        sys.setprofile(None)
        assert not future or future.exception(5) is None or "closed" in str(future.exception())
        if next(moments) <= moment:
            break


def test_an_error_that_nobody_reads_is_logged(caplog):
    read, unread = (rc.submit(rc.allreduce, x) for x in ("read", None))
    wait([read, unread], 20)
    assert isinstance(read.exception(), TypeError) and not caplog.records
    gc.disable()
    try:
        del read, unread
        rc.barrier()
        time.sleep(0.1)
    finally:
        gc.enable()
    (record,) = caplog.records
    assert re.search(r"test_submit.py:\d+ failed.*TypeError: None is not an array", record.message)


def test_a_future_that_is_left_locked_holds_up_no_other(size):
    """Ctrl-C in concurrent.futures.wait can leave it so."""
    for _ in range(200):
        time.sleep(0.001 * rc.rank())  # so that the ring's thread too waits for it
        done = rc.submit(rc.allreduce, 1)
        done.result()
        with done._condition:
            assert rc.submit(rc.allreduce, 1).result(timeout=10) == size
