"""`reset`, from each state that a ring can be in."""

import gc
import signal
import sys
import time
from contextlib import contextmanager, nullcontext, suppress

import numpy as np
import pytest
from mpi4py import MPI

import ringcoll as rc
from ringcoll._health.life import CLOSED
from ringcoll._health.monitor import closed_rings, free_closed_rings
from ringcoll._transport.mpi import departures

world = MPI.COMM_WORLD


@pytest.fixture(autouse=True)
def several(needs):
    needs(2, 4)


@pytest.fixture(params=["communicator", "ring", "mpi"])
def comm(request):
    parent = world.Dup()
    if request.param == "communicator":
        yield parent
        parent.Free()
    else:
        with rc.Ring(parent, link="mpi" if request.param == "mpi" else None) as ring:
            parent.Free()
            yield ring


@contextmanager
def interrupted():
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises((KeyboardInterrupt, rc.PeerError)):  # another rank's may come first
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, before)


def call_with_profiler(profiler, function, comm):
    """Only rank 1 has it."""
    try:
        sys.setprofile(profiler if world.rank == 1 else None)
        function(comm)
    finally:
        sys.setprofile(None)


def check(comm):
    assert rc.stats(comm).calls == 0
    assert rc.allreduce(10, comm=comm) == 10 * world.size
    assert (rc.allreduce(np.ones(300_000), comm=comm) == world.size).all()
    if isinstance(comm, MPI.Comm):  # no collective is left half done on it
        comm.Ibarrier().Wait()
        comm.Dup().Free()


def test_a_healthy_ring(comm):
    for _ in range(2):
        rc.reset(comm)
        check(comm)


@pytest.mark.parametrize("is_first_call", [False, True])
@pytest.mark.parametrize("callers", [[0], [1, 2, 3]])
def test_after_an_interrupt(comm, rank, is_first_call, callers):
    if not is_first_call:
        rc.barrier(comm)
    if rank in callers:
        with interrupted():
            rc.allreduce(1, comm=comm)
        with pytest.raises(rc.RingError, match=r"call ringcoll\.reset\(comm\) on all of its ranks"):
            rc.allreduce(1, comm=comm)
    world.Barrier()
    rc.reset(comm)
    check(comm)


@pytest.mark.parametrize("is_first_call", [False, True])
def test_it_ends_the_call_that_others_wait_in(comm, rank, is_first_call):
    if not is_first_call:
        rc.barrier(comm)
    if rank:
        with pytest.raises(rc.PeerError, match="rank 0 called reset") as caught:
            rc.allreduce(1, comm=comm)
        assert caught.value.ranks == [0]
    rc.reset(comm)
    check(comm)


def test_pending_calls_fail_and_write_nothing(comm, rank):
    rc.barrier(comm)
    x = np.ones(300_000)
    futures = [rc.submit(rc.allreduce, x, out=x, comm=comm) for _ in range(3 * (rank == 1))]
    rc.reset(comm)
    assert all(isinstance(future.exception(0), rc.RingError) for future in futures)
    check(comm)
    assert (x == 1).all()


@pytest.mark.parametrize("kind", ["communicator", "ring"])
def test_it_names_a_rank_that_does_not_come_and_can_be_repeated(rank, kind, monkeypatch):
    distrusted = departures.timed_out.copy()
    monkeypatch.setenv("RINGCOLL_TIMEOUT", "0.5")
    comm = world.Dup() if kind == "communicator" else rc.Ring()
    if rank != 1:
        with pytest.raises(rc.RingTimeoutError, match=r"reset at .*test_reset.*rank 1") as caught:
            rc.reset(comm)
        assert caught.value.ranks == [1]
    monkeypatch.delenv("RINGCOLL_TIMEOUT")
    if kind == "ring":
        comm._communicator.set_timeout(60)
    world.Barrier()
    rc.reset(comm)
    check(comm)
    assert departures.timed_out == distrusted  # or the job could be aborted at its end


def test_after_an_interrupted_reset(comm, rank):
    for quitter in (0, 1):
        if rank == quitter:
            with interrupted():
                rc.reset(comm)
        world.Barrier()
        rc.reset(comm)
        check(comm)


def test_a_ring_keeps_its_settings_and_shared_arrays(rank, size):
    with rc.Ring(timeout=77, segment_bytes=64) as ring:
        own, table = rc.empty(100_000, comm=ring), rc.empty(size, per="host", comm=ring)
        before, own[:] = ring._communicator.settings, 1
        rc.reset(ring)
        assert ring._communicator.settings == before
        assert (rc.allreduce(own, out=own, comm=ring) == size).all()
        assert list(rc.all_gather([float(rank)], out=table, comm=ring)) == list(range(size))


def test_a_closed_ring_stays_closed(rank):
    with rc.Ring() as ring:
        if rank == 1:
            ring.close()
        with pytest.raises(rc.RingError, match="been closed" if rank == 1 else "rank 1 closed"):
            rc.reset(ring)


def test_a_submitted_function_cannot_reset(comm):
    with pytest.raises(rc.RingError, match="already inside a call"):
        rc.submit(rc.reset, comm=comm).result()


def test_callbacks_pair_after_attempts_that_only_one_rank_made(rank, size):
    comm = world.Dup()
    with interrupted() if rank == 1 else nullcontext():
        if rank == 1:
            rc.barrier(comm)
    world.Barrier()
    rc.reset(comm)
    names = world.allgather(rc._ring.communicator_for(comm, "").name)
    assert names == names[:1] * size


def test_it_frees_the_old_rings(comm):
    """Only its own count: the collector may close an earlier test's ring on one rank alone."""
    old = set()
    for _ in range(20):
        old.add(rc._ring.communicator_for(comm, "").monitor)
        rc.reset(comm)
    assert all(monitor.life.state is CLOSED for monitor in old)
    deadline = time.monotonic() + 10
    while old & set(closed_rings):
        assert time.monotonic() < deadline
        free_closed_rings(len(closed_rings))


@pytest.mark.parametrize("where", ["share", "survey_hosts", "adopt", "CallQueue.__init__"])
def test_after_an_interrupt_between_the_waits(comm, rank, where):
    """Rank 1 is interrupted as each of these returns. The last comes once the others are done."""

    def interrupt(frame, event, _):
        if event == "return" and frame.f_code.co_qualname.endswith(where):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) if rank == 1 else suppress(rc.PeerError):
        call_with_profiler(interrupt, rc.reset, comm)
    world.Barrier()
    rc.reset(comm)
    check(comm)


def test_an_interrupted_collective_keeps_its_buffers(rank):
    """MPI still writes to them."""
    kept = []

    def interrupt(frame, event, _):
        if (
            event == "call"
            and frame.f_back.f_code.co_name == "share"
            and "slots" in frame.f_back.f_locals
        ):
            kept.append(frame.f_back.f_locals["slots"])
            raise KeyboardInterrupt

    comm = world.Dup()
    with suppress(KeyboardInterrupt, rc.PeerError):
        call_with_profiler(interrupt, rc.barrier, comm)
    gc.collect()
    kept.append(bytearray())
    assert rank != 1 or sys.getrefcount(kept[0]) > sys.getrefcount(kept[1])
    rc.reset(comm)
    check(comm)
