"""Rings: settings, statistics, memory, and life beside the user's own MPI."""

import gc
import os
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import ringcoll as rc

world = MPI.COMM_WORLD


def resident_mib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


def test_rank_and_size(ring):
    for comm in (None, world, ring):
        assert (rc.rank(comm), rc.size(comm)) == (world.rank, world.size)
    assert (rc.rank(MPI.COMM_SELF), rc.size(MPI.COMM_SELF)) == (0, 1)


def test_barrier_waits_for_the_last_rank(rank, size, mpi_tmp_path):
    (mpi_tmp_path / str(rank)).touch()
    assert rc.barrier() is None
    assert len(list(mpi_tmp_path.iterdir())) == size


@pytest.mark.parametrize(("op", "dtype"), [("sum", "f"), ("adasum", "f"), ("sum", "e")])
def test_stats_show_the_ring_bound(size, op, dtype):
    x = np.ones(size * 100_000, dtype)
    with rc.Ring() as ring:
        assert (ring.stats.calls, ring.stats.messages, ring.stats.bytes) == (0, 0, 0)
        for _ in range(3):
            rc.allreduce(x, op=op, wide=False, comm=ring)
        stats = ring.stats
    assert ring.stats == stats
    assert stats.calls == 3
    assert stats.messages >= 3 * 2 * (size - 1)
    assert stats.bytes == pytest.approx(3 * 2 * (size - 1) / size * x.nbytes, rel=0.01)


def test_a_closed_ring_refuses_calls():
    with rc.Ring() as ring:
        rc.allreduce(np.ones(2), comm=ring)
    ring.close()
    with pytest.raises(rc.RingError, match="closed"):
        rc.allreduce(np.ones(2), comm=ring)


def test_bad_communicators():
    with pytest.raises(TypeError, match="intracommunicator"):
        rc.allreduce(1, comm="world")
    with pytest.raises(ValueError, match="COMM_NULL"):
        rc.allreduce(1, comm=MPI.COMM_NULL)


def test_a_bad_setting_on_one_rank(rank, monkeypatch):
    if rank == 0:
        monkeypatch.setenv("RINGCOLL_SEGMENT_BYTES", "lots")
    with pytest.raises(rc.PeerError if rank else ValueError, match="RINGCOLL_SEGMENT_BYTES"):
        rc.Ring()


@pytest.mark.parametrize(
    ("setting", "odd", "usual"),
    [
        ("segment_bytes", 128, 64),
        ("link", "mpi", "auto"),
        ("algorithm", "ring", "direct"),
        ("levels", "flat", "auto"),
        ("single_copy", "never", "auto"),
    ],
)
def test_settings_that_differ(rank, needs, setting, odd, usual):
    needs(2)
    with pytest.raises(rc.MismatchError, match=rf"{setting}.* {odd}.* {usual}") as caught:
        rc.Ring(**{setting: odd if rank == 1 else usual})
    assert caught.value.ranks == [1]


def test_kernels_may_differ_between_ranks(rank):
    x = np.random.default_rng(rank).normal(size=300).astype("e")
    with rc.Ring(kernels="numpy" if rank % 2 else "auto", segment_bytes=64) as ring:
        assert rc.allreduce(x, comm=ring).tobytes() == rc.allreduce(x).tobytes()


def test_split_communicators(rank, size):
    half = world.Split(rank % 2, -rank)
    assert rc.all_gather(rank, comm=half).tolist() == list(range(rank % 2, size, 2))[::-1]
    half.Free()


def test_the_users_wildcard_receive_gets_nothing(rank, size):
    comm, inbox = world.Dup(), np.zeros(1, "i")
    pending = comm.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    for count in (1, 100_000):
        rc.allreduce(np.ones(count), comm=comm)
    assert not pending.Test()
    rc.barrier(comm)
    comm.Send(np.int32([42]), (rank + 1) % size)
    pending.Wait()
    assert inbox[0] == 42
    comm.Free()


def test_thousands_of_communicators(size, needs, monkeypatch):
    needs(2, 2)
    monkeypatch.setenv("RINGCOLL_SEGMENT_BYTES", "4096")  # small slots are quicker to allocate
    for turn in range(5000):
        if turn == 500:
            before = resident_mib()
        comm = world.Dup()
        assert rc.allreduce(1, comm=comm) == size
        comm.Free()
    assert resident_mib() - before < 8


def test_forgotten_rings_are_freed(needs):
    needs(2, 2)
    # More than MPICH has communicators for.
    assert all(rc.allreduce(1, comm=rc.Ring(segment_bytes=4096)) == 2 for _ in range(2500))


@pytest.mark.parametrize("kernels", ["auto", "numpy"])
def test_memory_does_not_grow_with_the_data(needs, size, kernels):
    needs(2, 3)
    x = np.ones(48 << 20, np.float16)
    tracemalloc.start()
    with rc.Ring(kernels=kernels) as ring:
        rc.allreduce(x, out=x, comm=ring)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20
    assert x[0] == x[-1] == size


def test_caches_are_bounded(needs):
    needs(2, 2)
    x = np.ones(10_000, "b")
    for count in range(10_000):
        if count == 3000:
            before = resident_mib()
        rc.allreduce(x[:count], name=str(count))
    assert resident_mib() - before < 8


@pytest.mark.parametrize("comes", [False, True])
def test_a_ring_that_timed_out_does_not_spoil_later_ones(rank, size, needs, comes):
    needs(3, 3)
    first, second = world.Dup(), world.Dup()
    if rank == 1:
        world.recv(source=0)
    if rank != 1 or comes:
        with pytest.raises(rc.RingTimeoutError) as caught:
            rc.Ring(first, timeout=30 if rank else 0.3)
        assert caught.value.ranks == [1]
    if rank == 0:
        world.send(None, 1)
    for comm in (second, first) if comes else (second,):
        time.sleep(0.3 * (rank == 2))
        with rc.Ring(comm, timeout=30) as ring:
            assert rc.allreduce(1, comm=ring) == size
