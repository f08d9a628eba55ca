"""isend and irecv make progress, whatever their rank does next."""

import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI

import ringcoll as rc
from ringcoll._transport.matching import Receive

RANK, SIZE = rc.rank(), rc.size()
LAST, LARGE = SIZE - 1, 1_000_000
PATIENCE = timedelta(seconds=20)


@pytest.fixture(params=["mpi4py", "gloo"])
def other_barrier(request):
    """ringcoll takes no part in either, and Gloo's makes no MPI call."""
    if request.param == "mpi4py":
        if MPI.COMM_WORLD.size != SIZE:
            pytest.skip("needs an MPI launcher")
        return MPI.COMM_WORLD.Barrier
    return partial(dist.barrier, request.getfixturevalue("gloo"))


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


@pytest.mark.parametrize("source", [LAST, None])
def test_a_send_ends_while_the_receiver_is_elsewhere(group, other_barrier, source):
    x = torch.arange(LARGE) * (RANK == LAST)
    work = dist.irecv(x, source, group) if RANK == 0 else None
    if RANK == LAST:
        dist.isend(x, 0, group).wait(PATIENCE)
    other_barrier()
    if work:
        assert work.wait() and work._source_rank() == LAST and torch.equal(x, torch.arange(LARGE))


def test_a_receive_ends_while_the_sender_is_elsewhere(group, other_barrier):
    x = torch.arange(LARGE) * (RANK == LAST)
    work = dist.isend(x, 0, group) if RANK == LAST else None
    if RANK == 0:
        assert dist.irecv(x, LAST, group).wait(PATIENCE) and torch.equal(x, torch.arange(LARGE))
    other_barrier()
    assert not work or work.wait()


def test_receiving_into_an_inference_tensor_from_a_negated_view():
    with torch.inference_mode():
        x = torch.zeros(1)
    if RANK == LAST:
        dist.send(torch.tensor([2j]).conj().imag, 0)
    elif RANK == 0:
        assert dist.recv(x) == LAST and x.item() == -2


def test_polling():
    """Gloo's messages never say that they have completed."""
    x = torch.zeros(LARGE)
    if RANK == 0:
        work = dist.irecv(x, LAST)
        assert not work.is_completed()
    dist.barrier()
    if RANK == 0:
        poll(work)
        assert (x == 1).all() and work.is_success() and work.result()[0] is x
    elif RANK == LAST:
        poll(dist.isend(x + 1, 0))


def test_a_wrong_size_is_reported_however_the_receiver_looks():
    if RANK == LAST:
        dist.send(torch.ones(3), 0)
    elif RANK == 0:
        poll(work := dist.irecv(x := torch.zeros(2), LAST))
        for wait in (work.wait, work.result):
            with pytest.raises(rc.MismatchError, match=f"rank {LAST} sent 3 elements"):
                wait()
        assert not work.is_success() and not x.any()


def test_a_receive_times_out_and_the_late_message_is_not_written():
    group, x = dist.new_group(), torch.zeros(1)
    if RANK == 0:
        with pytest.raises(rc.RingTimeoutError, match=f"test_messages.py.*rank {LAST} has not"):
            dist.irecv(x, LAST, group).wait(timedelta(seconds=0.5))
    dist.barrier()
    if RANK == LAST:
        dist.isend(x + 1, 0, group)
    dist.barrier()
    time.sleep(0.05)
    assert not x.any()


def test_polling_ends_when_the_peer_has_left():
    group = dist.new_group()
    if RANK == 0:
        poll(work := dist.irecv(torch.zeros(1), LAST, group))
        assert isinstance(work.exception(), rc.PeerError) and work.exception().ranks == [LAST]
    dist.destroy_process_group(group)


@pytest.mark.parametrize("count", [1, LARGE])
def test_tags_up_to_the_largest_match_in_any_order(group, count):
    tags = [2**31 - 1, 0, 2**30, 0]
    if RANK == LAST:
        works = [dist.isend(torch.full([count], n), 0, group, tag) for n, tag in enumerate(tags)]
        assert all(work.wait(PATIENCE) for work in works)
    elif RANK == 0:
        for n in (2, 1, 3, 0):
            dist.recv(x := torch.zeros(count, dtype=torch.int64), LAST, group, tags[n])
            assert (x == n).all()


@pytest.mark.parametrize("count", [1, LARGE])
def test_a_message_that_nobody_received_dies_with_its_group(count):
    for turn in range(4):
        group, x = dist.new_group(), torch.zeros(count)
        if RANK == LAST:
            dist.send(x + turn, 0, group)
            dist.isend(x + 666, 0, group)
        elif RANK == 0:
            dist.recv(x, LAST, group)
            assert (x == turn).all()
        dist.barrier()
        dist.destroy_process_group(group)
        dist.barrier()
    for own in [MPI.COMM_WORLD.Dup() for _ in range(8)]:
        assert not (own.Iprobe() or own.Iprobe())
        own.Free()


def test_a_send_looks_at_no_other_pending_message(monkeypatch):
    tests, xs, original = [], torch.zeros(2000, 1), Receive.Test
    works = [dist.irecv(x, LAST, tag=n) for n, x in enumerate(xs)] if RANK == 0 else []
    monkeypatch.setattr(Receive, "Test", lambda self: tests.append(self) or original(self))
    if RANK == 0:
        dist.send(torch.ones(1), LAST)
        time.sleep(0.02)
        assert not tests
    elif RANK == LAST:
        dist.recv(torch.ones(1), 0)
    dist.barrier()
    for n in reversed(range(len(xs) * (RANK == LAST))):
        dist.send(torch.tensor([float(n)]), 0, tag=n)
    assert all(work.wait() and xs[n] == n for n, work in enumerate(works))


def test_the_profiler_names_a_receive_from_any_source(group):
    if RANK == LAST:
        dist.send(torch.ones(1), 0, group)
    elif RANK == 0:
        with torch.profiler.profile() as profile:
            dist.recv(torch.ones(1), group=group)
        assert f"{dist.get_backend(group)}:recvAnySource" in [e.name for e in profile.events()]


@pytest.mark.slow
def test_a_message_of_over_two_gibibytes():
    count = 2**28 + 3
    if RANK == LAST:
        dist.send(torch.arange(count), 0)
    elif RANK == 0:
        dist.recv(x := torch.empty(count, dtype=torch.int64), LAST)
        assert torch.equal(x[::4099], torch.arange(0, count, 4099)) and x[-1] == count - 1


def test_a_message_may_have_any_dtype():
    x = torch.tensor([1.5 * (RANK == LAST)]).to(torch.float8_e4m3fn)
    if RANK == LAST:
        dist.send(x, 0)
    elif RANK == 0:
        assert dist.recv(x, LAST) == LAST and x.float() == 1.5
