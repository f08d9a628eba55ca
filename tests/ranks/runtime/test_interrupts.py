"""An exception from a signal handler, at any moment, never hangs a ring or spoils a result."""

import inspect
import itertools
import random
import signal
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import ringcoll as rc

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def blocking(x, ring):
    return rc.allreduce(x, comm=ring)


def submitted(x, ring):
    return rc.submit(rc.allreduce, x, comm=ring).result()


def behind_others(x, ring):
    rc.submit(rc.allreduce, x, comm=ring).add_done_callback(id)
    return rc.allreduce(x, comm=ring)


def of_a_new_kind(x, ring):
    return rc.grouped_allreduce([x.astype(">f8")], comm=ring)[0]


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.fixture(autouse=True)
def timer_signal():
    previous = signal.signal(signal.SIGALRM, interrupt)
    yield
    signal.signal(signal.SIGALRM, previous)


def call_until_interrupted(call, ring, seconds):
    with pytest.raises(KeyboardInterrupt):
        # It repeats, because Python drops an exception that lands in a finalizer.
        signal.setitimer(signal.ITIMER_REAL, seconds, 0.5)
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            assert call(np.ones(3), ring).tolist() == [rc.size(ring)] * 3
    signal.setitimer(signal.ITIMER_REAL, 0)


CALLS = [blocking, submitted, behind_others, of_a_new_kind]


@pytest.mark.parametrize("call", CALLS)
def test_on_one_rank_the_next_call_works_or_says_why(needs, call):
    needs(1, 1)
    draw, ring = random.Random(0), rc.Ring()
    for _ in range(300):
        call_until_interrupted(call, ring, draw.uniform(1e-5, 2e-4))
        try:
            assert rc.submit(rc.allreduce, 2, comm=ring).result(10) == rc.allreduce(2, comm=ring)
        except rc.RingError as error:
            assert "interrupted by" in str(error)
            ring.close()
            ring = rc.Ring()


@pytest.mark.parametrize("link", ["auto", "mpi"])
@pytest.mark.parametrize("call", CALLS)
def test_the_other_ranks_are_told(rank, size, needs, call, link):
    needs(2, 3)
    draw = random.Random(1)
    for _ in range(15):
        ring = rc.Ring(link=link, timeout=20)
        culprit, seconds = draw.randrange(size), draw.uniform(1e-5, 2e-3)
        if rank == culprit:
            call_until_interrupted(call, ring, seconds)
        # All ranks make equal calls, so a lost one is no mismatch, and only a name ends the loop.
        with pytest.raises(rc.RingError) as caught:
            while rank != culprit:
                assert call(np.ones(3), ring).tolist() == [size] * 3
            rc.allreduce(np.ones(3), comm=ring, name="after the interrupt")
        assert not isinstance(caught.value, rc.RingTimeoutError), caught.value
        ring.close()


@pytest.mark.parametrize("kind", ["numpy", "torch", "torch-gather"])
def test_a_handlers_exception_always_reaches_the_program(needs, kind):
    needs(1, 1)
    x = np.ones(4) if kind == "numpy" else pytest.importorskip("torch").ones(4)
    call, draw = rc.all_gather if "gather" in kind else rc.allreduce, random.Random(2)

    def fire(*_):
        fired.append(True)
        raise TimeoutError

    signal.signal(signal.SIGALRM, fire)
    for _ in range(100):
        ring, fired = rc.Ring(), []
        call(x, comm=ring)
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-4, 3e-4))
            while not fired:
                call(x, comm=ring)
        ring.close()


def test_an_interrupt_leaves_no_lock_held(needs):
    """Python 3.14 can interrupt a `with` statement between taking the lock and the block."""
    needs(1, 1)
    draw, future = random.Random(3), rc.submit(rc.allreduce, 1)
    future.result()
    for _ in range(300):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-4, 2e-4))
            while True:
                future.add_done_callback(id)
        other = threading.Thread(target=future.add_done_callback, args=(id,), daemon=True)
        other.start()
        other.join(10)
        assert not other.is_alive()


@pytest.mark.parametrize("link", ["auto", "mpi"])
@pytest.mark.parametrize("count", [3, 100_000])
def test_an_error_at_each_moment_of_a_first_call_leaves_nothing_half_made(
    rank, size, needs, link, count
):
    """The moments are those at which Python runs signal handlers."""
    needs(2, 2)
    x = np.ones(count)

    def raise_at_the_moment(frame, event, _):
        counts = frame.f_globals["__name__"] not in (__name__, "ringcoll._api", "ringcoll._ring")
        counts &= (event, frame.f_code.co_name) != ("call", "call")  # the dispatcher's
        counts &= not frame.f_code.co_flags & inspect.CO_GENERATOR  # closing one runs none
        if event in ("call", "c_return") and counts and next(moments) == moment:
            raise TimeoutError

    for moment in itertools.count():
        moments, is_past_the_end = itertools.count(), False
        with rc.Ring(link=link, timeout=20, segment_bytes=1 << 19) as ring:
            with suppress(TimeoutError, rc.PeerError):
                sys.setprofile(None if rank else raise_at_the_moment)
                rc.allreduce(x, comm=ring)
                sys.setprofile(None)
                is_past_the_end = not rank
                assert rank or next(moments) <= moment, "the error was lost"
            try:
                assert rc.allreduce(10 * x, comm=ring)[0] == 10 * size
            except rc.RingError as error:
                assert "TimeoutError" in str(error)
        if rc.allreduce(is_past_the_end):
            break
    assert moment > 50
