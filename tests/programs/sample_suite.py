"""Each kind of one-rank failure. A test's name starts with the outcome that it should have, and
after each comes one that shows the ranks to be in step on every ring."""

import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from mpi4py import MPI

import ringcoll as rc

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
ODD = RANK == 1


def fail_on(rank=1):
    print(f"output of rank {RANK}")
    assert rank != RANK, "planted"


def check_sums(comm=None):
    assert rc.allreduce(10, comm=comm) == 10 * rc.size(comm)
    assert (rc.allreduce(np.ones(50_000), comm=comm) == rc.size(comm)).all()


def test_failed_in_the_worlds_first_call():
    fail_on()
    rc.allreduce(1)


def test_passed_with_mpis_own_collectives_after_that():
    WORLD.Ibarrier().Wait()
    WORLD.Dup().Free()
    check_sums()


@pytest.fixture(scope="session")
def comms():
    with rc.Ring() as ring, rc.Ring(link="mpi") as over_mpi:
        yield {"world": None, "ring": ring, "mpi": over_mpi, "split": WORLD.Split(RANK // 2)}
        rc.barrier(ring)


@pytest.fixture
def in_step(comms):
    """It checks before and after the test."""
    for comm in comms.values():
        check_sums(comm)
    yield
    for comm in comms.values():
        check_sums(comm)


@pytest.mark.usefixtures("in_step")
class TestKinds:
    @pytest.mark.parametrize("comm", ["world", "ring", "mpi", "split"])
    @pytest.mark.parametrize("rank", [0, 1])
    def test_failed_before_a_call(self, comms, comm, rank):
        fail_on(rank)
        rc.allreduce(1, comm=comms[comm])

    def test_failed_after_the_last_call(self):
        rc.allreduce(1)
        fail_on()

    def test_failed_alike_on_all_but_the_first(self):
        time.sleep(0.1 * RANK)
        assert RANK == 0
        rc.barrier()

    def test_failed_in_two_ways(self):
        fail_on()
        with suppress(rc.PeerError):
            rc.barrier()
        if RANK == 0:
            raise KeyError("second")

    def test_failed_with_calls_pending(self):
        if ODD:
            rc.submit(rc.allreduce, 1).add_done_callback(lambda future: future.exception())
        fail_on()

    @pytest.mark.parametrize("culprit", [1, 2])
    def test_failed_with_a_call_that_ends_later(self, culprit):
        """Rank 1 ends the test with a call pending, and then the others make one more."""
        time.sleep(0.2 * (not ODD))
        rc.submit(rc.allreduce, 1).add_done_callback(lambda future: future.exception())
        fail_on(culprit % SIZE)
        if not ODD:
            rc.barrier()

    def test_failed_before_a_finally(self):
        try:
            fail_on()
            rc.allreduce(1)
        finally:
            rc.barrier()

    def test_failed_while_others_wait_for_a_future(self):
        fail_on()
        rc.submit(rc.allreduce, 1).result()

    def test_failed_while_others_make_a_ring(self):
        fail_on()
        rc.Ring()

    def test_failed_with_bad_arguments(self):
        rc.allreduce(1, op="planted" if ODD else "sum")

    def test_failed_by_exiting(self):
        if ODD:
            raise SystemExit("planted")
        rc.barrier()

    @pytest.mark.timeout(0.5, func_only=True)
    def test_failed_by_timing_out(self):
        time.sleep(30 * ODD)

    def test_failed_by_returning_early(self):
        if not ODD:
            rc.barrier()

    def test_failed_in_a_subtest(self, subtests):
        with subtests.test():
            fail_on()

    def test_skipped_in_the_body(self):
        if ODD:
            pytest.skip("planted")
        rc.allreduce(1)

    def test_failed_beside_a_skip(self):
        fail_on()
        pytest.skip("not the news")

    @pytest.mark.xfail(strict=True, raises=AssertionError)
    @pytest.mark.parametrize("waits", [False, True])
    def test_xfailed(self, waits):
        fail_on()
        if waits:
            rc.barrier()

    @pytest.mark.xfail(strict=True)
    def test_failed_by_passing(self):
        rc.barrier()

    def test_passed_by_raising(self):
        with pytest.raises(ValueError if ODD else rc.PeerError):
            rc.allreduce(1, op="planted" if ODD else "sum")

    def test_passed_slowly(self):
        time.sleep(0.3 * ODD)
        rc.barrier()
        time.sleep(0.3 * ODD)


@pytest.fixture(scope="module")
def unused_split():
    return WORLD.Split(0, -RANK)


@pytest.mark.parametrize("rank", [1, 0])
def test_failed_in_a_communicators_first_call(unused_split, rank):
    fail_on(rank)
    rc.allreduce(1, comm=unused_split)


@pytest.mark.timeout(0.3, func_only=True)
def test_failed_by_timing_out_in_that_first_call(unused_split):
    time.sleep(30 * ODD)
    rc.allreduce(1, comm=unused_split)


def test_passed_on_that_communicator(unused_split):
    unused_split.Ibarrier().Wait()
    check_sums(unused_split)


def test_passed_though_it_breaks_a_ring(comms):
    with pytest.raises(ZeroDivisionError):
        rc.submit(lambda **_: 1 / 0, comm=comms["ring"]).result()


@pytest.fixture
def fails_to_set_up():
    fail_on()
    rc.allreduce(1)


@pytest.fixture
def fails_to_tear_down():
    yield
    fail_on()
    rc.allreduce(1)


def test_error_in_setup(in_step, fails_to_set_up):
    raise AssertionError("must not run")


def test_error_in_teardown(fails_to_tear_down):
    check_sums()


@pytest.fixture(scope="module")
def total():
    yield rc.allreduce(1)
    rc.barrier()


@pytest.fixture(scope="module")
def split_by_mpi():
    return WORLD.Dup()


@pytest.fixture(scope="session")
def fails_for_good():
    fail_on()


@pytest.mark.skipif(ODD, reason="planted")
def test_skipped_by_a_mark(split_by_mpi, total):
    rc.allreduce(1)


@pytest.mark.parametrize("again", [False, True])
def test_error_before_another_fixture(fails_for_good, total, again):
    raise AssertionError("must not run")


def test_passed_with_that_other_fixture(in_step, split_by_mpi, total):
    assert total == SIZE


@pytest.fixture(scope="class")
def heartbeat():
    """A thread that makes calls of its own throughout."""
    ring, stop = rc.Ring(), threading.Event()

    def beat():
        while not rc.allreduce(stop.is_set(), comm=ring):
            time.sleep(0.001)

    with ThreadPoolExecutor() as pool:
        future = pool.submit(beat)
        yield
        stop.set()
        future.result()


class TestBeside:
    @pytest.mark.parametrize("again", range(20))
    def test_passed_beside_a_thread(self, heartbeat, again):
        time.sleep(0.005)


def test_passed_with_time_mocked(monkeypatch):
    pause, sleeps = time.sleep, []
    monkeypatch.setattr(time, "sleep", sleeps.append)
    monkeypatch.setattr(time, "monotonic", iter([]).__next__)
    pause(0.3)
    assert not sleeps


class TestUnittest(unittest.TestCase):
    def tearDown(self):
        rc.barrier()

    def test_failed(self):
        self.assertFalse(ODD, "planted")
        rc.allreduce(1)

    def test_skipped_inside(self):
        if ODD:
            self.skipTest("planted")
        rc.allreduce(1)

    @unittest.skipIf(ODD, "planted")
    def test_skipped_by_a_decorator(self):
        rc.allreduce(1)

    @unittest.expectedFailure
    def test_xfailed_in_unittest(self):
        fail_on()

    def test_passed(self):
        check_sums()
