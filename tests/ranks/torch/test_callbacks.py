"""Collectives made in a future's callbacks pair up, whichever rank is late."""

import gc
import random
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import ringcoll as rc

RANK, SIZE = rc.rank(), rc.size()


def start(value, group=None):
    """A future of SIZE * value. All the shapes agree, so a wrong pairing gives a wrong sum."""
    return dist.all_reduce(torch.tensor([value]), group=group, async_op=True).get_future()


def total(value, group=None):
    return start(value, group).wait()[0].item() / SIZE


def attach_while_pending(attach):
    """The result of `attach` on rank 0, whose first call cannot end before it returns."""
    if RANK:
        rc.barrier()
    attached = attach()
    if not RANK:
        rc.barrier()
    return attached


def test_waiting_in_a_callback(group):
    def callback(first):
        x = first.value()[0]
        dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=group, async_op=True).wait()
        return total(x.item(), group)

    assert attach_while_pending(lambda: start(1, group).then(callback)).wait() == SIZE**3


def test_a_completed_future_calls_back_at_once(group):
    future, threads = start(1, group), []
    future.wait()
    future.add_done_callback(lambda _: threads.append(threading.current_thread()))
    assert threads == [threading.current_thread()] and future.then(lambda _: 5).value() == 5


@pytest.mark.parametrize("seed", range(4))
def test_any_tree_of_callbacks_with_any_timing(seed):
    program, timing = random.Random(seed), random.Random(seed * SIZE + RANK)
    futures, sums = [start(0)], {}

    def call(value):
        time.sleep(timing.choice([0, 0, 0.002]))
        sums[value] = total(value)

    for value in range(1, 60):
        time.sleep(timing.choice([0, 0, 0.004]))
        parent, kind = program.choice(futures[-4:]), program.randrange(5)
        if kind == 0:
            futures.append(start(value).then(lambda f, v=value: sums.update({v: mean(f)})))
        elif kind == 1:
            futures.append(parent.then(lambda _, v=value: call(v)))
        elif kind == 2:
            parent.add_done_callback(lambda _, v=value: call(v))
        elif kind == 3:
            futures.append(parent.then(lambda _, v=value: start(-v).then(lambda _: call(v))))
        else:
            futures.append(start(value))
            sums[value] = futures[-1]
    dist.barrier()
    torch.futures.wait_all(futures)
    means = {value: mean(got) if hasattr(got, "wait") else got for value, got in sums.items()}
    assert means == {value: value for value in range(1, 60)}


def mean(future):
    return future.wait()[0].item() / SIZE


def test_a_callback_keeps_its_place_between_the_calls_around_it():
    x = torch.tensor([RANK + 1])

    def attach():
        first = start(1)
        dist.all_reduce(x, async_op=True)
        first.then(lambda _: dist.all_reduce(x, dist.ReduceOp.PRODUCT))
        return dist.all_reduce(x, async_op=True)

    attach_while_pending(attach).wait()
    assert x.item() == sum(range(SIZE + 1)) ** SIZE * SIZE


def test_a_callback_may_go_to_another_group_and_back():
    other = dist.new_group()

    def callback(_):
        return start(2, other).then(lambda second: total(mean(second) + 1)).wait()

    assert attach_while_pending(lambda: start(1).then(callback)).wait() == 3


def test_a_callback_on_collected_futures():
    def attach():
        both = torch.futures.collect_all([start(1), start(2)])
        return both.then(lambda done: total(sum(map(mean, done.value()))))

    assert attach_while_pending(attach).wait() == 3


def test_a_callback_that_raises(group):
    def attach():
        return start(1, group).then(lambda _: {}["key"]).then(lambda failed: failed.value())

    with pytest.raises(RuntimeError, match="KeyError"):
        torch.futures.wait_all([attach_while_pending(attach)])
    assert total(2, group) == 2


def test_a_mismatch_reaches_the_callbacks():
    def attach():
        work = dist.all_reduce(torch.ones(1 + (RANK == 1)), async_op=True)
        return work.get_future(), work.get_future().then(lambda failed: failed.value())

    for future in attach_while_pending(attach):
        with pytest.raises(RuntimeError, match="rank 1 passed shape"):
            future.wait()


def test_waiting_for_a_call_that_is_queued_behind_the_callback_is_an_error():
    later = []

    def attach():
        first = start(1)
        stuck = None if RANK else first.then(lambda _: later[0].wait())
        later.append(start(2))
        return stuck

    if stuck := attach_while_pending(attach):
        with pytest.raises(RuntimeError, match="queued behind it"):
            stuck.wait()
    assert mean(later[0]) == 2


def test_destroying_a_group_lets_its_calls_finish():
    group = dist.new_group()
    future = attach_while_pending(lambda: start(1, group).then(lambda _: total(2, group)))
    time.sleep(0.05 * RANK)
    dist.destroy_process_group(group)
    assert future.wait() == 2


def test_aborting_a_group_fails_its_futures():
    group = dist.new_group()
    dist.barrier()
    if RANK == 0:
        chained = start(1, group).then(mean)
        group.abort()
        with pytest.raises(RuntimeError, match="has been closed"):
            chained.wait()
    dist.barrier()


def test_a_finished_call_lets_go_of_its_tensor():
    gc.disable()
    try:
        x = torch.ones(1)
        alive = weakref.ref(x)
        dist.all_reduce(x, async_op=True).get_future().then(lambda _: None).wait()
        del x
        deadline = time.monotonic() + 10
        while alive() is not None and time.monotonic() < deadline:
            time.sleep(0.001)
        assert alive() is None
    finally:
        gc.enable()
