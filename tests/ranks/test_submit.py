import time
from concurrent.futures import Future

import numpy as np
import pytest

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
