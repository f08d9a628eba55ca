"""What the other ranks of a ring with no MPI see when one goes."""

import os
import resource
import signal
import threading
import time

import numpy as np
import pytest
from processes import KILLED, Child, outcomes

import ringcoll as rc
from ringcoll._front import messages_of


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("when", ["between calls", "in a transfer", "with a child alive"])
@pytest.mark.parametrize(
    "settings", [{}, {"single_copy": "always"}, {"kernels": "numpy", "algorithm": "ring"}], ids=str
)
def test_a_killed_rank_is_named_and_the_survivors_make_a_new_ring(tmp_path, when, settings):
    def rank_main(rank):
        ring = rc.Ring.from_store(tmp_path, rank, 4, timeout=3, **settings)
        x = np.ones(1 << 22)
        if rank == 1 and when == "with a child alive" and not os.fork():
            time.sleep(4)
            os._exit(0)
        if rank == 1:
            threading.Timer(0.1, die).start() if when == "in a transfer" else die()
        with pytest.raises(rc.PeerError, match="has died") as raised:
            while True:
                rc.allreduce(x, op="max", out=x, comm=ring)
        with pytest.raises(rc.PeerError, match="rank 1 has died"):
            rc.reset(ring)
        survivors = rc.Ring.from_store(tmp_path, [0, 2, 3].index(rank), 3)
        return raised.value.ranks, rc.allreduce(rank, comm=survivors)

    survivors = [Child(rank_main, rank) for rank in (0, 2, 3)]
    killed = Child(rank_main, 1)
    assert [child.outcome() for child in survivors] == [([1], 5)] * 3
    killed.process.kill()
    assert not os.listdir(tmp_path)


def test_a_killed_rank_is_named_while_an_earlier_one_is_still_busy(tmp_path):
    def rank_main(rank):
        ring = rc.Ring.from_store(tmp_path, rank, 3, timeout=3)
        while rank == 0 and not (tmp_path / "named").exists():
            time.sleep(0.01)
        try:
            die() if rank == 2 else rc.barrier(ring)
        except rc.RingError as error:
            (tmp_path / "named").touch()
            return type(error), error.ranks

    assert outcomes(rank_main, range(3)) == [(rc.PeerError, [2])] * 2 + [KILLED]


def test_a_rank_that_dies_after_its_part_does_not_fail_that_call(tmp_path):
    """Rank 2 has nothing to send or to receive, and rank 0 waits long for rank 1."""

    def rank_main(rank):
        ring = rc.Ring.from_store(tmp_path, rank, 3, algorithm="direct", kernels="numpy")
        if rank == 1:
            transport, walk = ring._communicator._transport, ring._communicator._transport._walk
            transport._walk = lambda *args: (time.sleep(0.6), walk(*args))
        gathered = rc.gather(np.ones(100_000 * (rank == 1)), comm=ring)
        return die() if rank == 2 else rank or gathered.sum()

    assert outcomes(rank_main, range(3)) == [100_000, 1, KILLED]


def test_a_rank_that_returns_with_its_ring_open_finishes_its_calls_and_says_so(tmp_path):
    kept = []

    def rank_main(rank):
        kept.append(ring := rc.Ring.from_store(tmp_path, rank, 3))
        if rank == 1:
            return rc.submit(rc.allreduce, 1, comm=ring) and None
        time.sleep(0.2)
        assert rc.allreduce(1, comm=ring) == 3
        rc.barrier(ring)

    first, _, last = outcomes(rank_main, range(3))
    assert first.ranks == last.ranks == [1] and "rank 1 exited" in str(first)


def test_reset_and_rings_made_from_a_ring(tmp_path):
    def rank_main(rank):
        ring = rc.Ring.from_store(tmp_path, rank, 3, timeout=1)
        if rank:
            with pytest.raises(rc.RingTimeoutError, match="rank 0"):
                rc.barrier(ring)
            (tmp_path / "timed out").touch()
        while not (tmp_path / "timed out").exists():
            time.sleep(0.01)
        for _ in range(3):
            rc.reset(ring)
        with rc.Ring(ring, kernels="numpy") as second:
            shared = rc.empty(3, int, per="host", comm=second)
            return rc.allreduce(1, comm=ring), list(rc.all_gather([rank], out=shared, comm=second))

    assert outcomes(rank_main, range(3)) == [(3, [0, 1, 2])] * 3
    assert os.listdir(tmp_path) == ["timed out"]


def test_a_forked_child_leaves_its_parents_ring_alone_and_makes_its_own(tmp_path):
    def child_main(ring, rank):
        with pytest.raises(rc.RingError, match="fork or helper"):
            rc.barrier(ring)
        own, done = rc.Ring.from_store(tmp_path / "children", rank, 2), threading.Event()
        rc.submit(rc.barrier, own).add_done_callback(lambda _: done.set())
        return done.wait(30)

    def rank_main(rank):
        ring = rc.Ring.from_store(tmp_path, rank, 2)
        rc.submit(rc.barrier, ring).add_done_callback(id)
        rc.barrier(ring)
        return Child(child_main, ring, rank).outcome(), rc.allreduce(1, comm=ring)

    assert outcomes(rank_main, range(2)) == [(True, 2)] * 2


def test_rings_that_come_and_go_keep_no_files(tmp_path):
    def rank_main(rank):
        counts = []
        for _ in range(60):
            rc.Ring.from_store(tmp_path, rank, 3).close()
            counts.append(len(os.listdir("/proc/self/fd")))
        return max(counts) - counts[0]

    assert max(outcomes(rank_main, range(3))) <= 3


def test_a_thread_that_outlives_the_target_can_still_make_calls(tmp_path):
    def rank_main(rank):
        def save():
            time.sleep(0.2)
            (tmp_path / f"{rank} {rc.allreduce(1, comm=ring)}").touch()

        ring = rc.Ring.from_store(tmp_path, rank, 2)
        threading.Thread(target=save).start()

    outcomes(rank_main, range(2))
    assert sorted(os.listdir(tmp_path)) == ["0 2", "1 2"]


def test_an_exception_in_a_with_block_is_told(tmp_path):
    def rank_main(rank):
        with rc.Ring.from_store(tmp_path, rank, 3) as ring:
            rc.allreduce(1 / rank, comm=ring)

    assert all("raised ZeroDivisionError" in str(e) for e in outcomes(rank_main, range(3))[1:])


def test_a_rank_with_no_descriptor_to_spare_can_wait_and_leave(tmp_path):
    def rank_main(rank):
        ring = rc.Ring.from_store(tmp_path, rank, 2, warn_after=0.1, timeout=20)
        if rank:
            time.sleep(0.7)
            rc.barrier(ring)
            return rc.barrier(ring)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        rc.barrier(ring)
        ring.close()
        time.sleep(1)

    first, second = outcomes(rank_main, range(2))
    assert first is None and isinstance(second, rc.PeerError) and second.ranks == [0]


def messages_between(folder, rank, size):
    ring = rc.Ring.from_store(folder, rank, size, timeout=20)
    return ring, messages_of(ring)


def test_all_along_a_chain_of_receives_name_the_killed_rank(tmp_path):
    def rank_main(rank):
        _ring, messages = messages_between(tmp_path, rank, 4)
        try:
            messages.receive("", rank - 1, 0, id).wait() if rank else die()
        except rc.PeerError as error:
            (tmp_path / str(rank)).touch()
            while len(os.listdir(tmp_path)) < 3:  # it lives on
                time.sleep(0.01)
            return error.ranks

    assert outcomes(rank_main, range(4)) == [KILLED, [0], [0], [0]]


@pytest.mark.parametrize("receiver", ["dead", "busy"])
def test_small_sends_do_not_run_on_without_a_receiver(tmp_path, receiver):
    def rank_main(rank):
        _ring, messages = messages_between(tmp_path, rank, 2)
        if rank:
            return die() if receiver == "dead" else time.sleep(2)
        time.sleep(0.3)
        for _ in range(10 if receiver == "dead" else 5000):
            messages.send(np.ones(4, np.uint8), "", 1, 0).wait(1)

    assert outcomes(rank_main, range(2))[0].ranks == [1]
