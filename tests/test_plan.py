"""Plays the plans without MPI, counting every contribution."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringcoll import _plan
from ringcoll._plan import Cut, Seat
from ringcoll._schedule import FINISH, KEEP, NOBODY, READ, WIDE_IN, WIDE_OUT


def cut_of(lengths, itemsizes=(4,), outer=1, inner=1):
    sizes, ones = np.array(itemsizes), np.ones(len(itemsizes), int)
    return Cut(sizes, sizes, ones * outer, ones * inner, np.array(lengths))


def seats(ranks, segment_bytes=8, ride_bytes=0):
    order = tuple(random.Random(ranks).sample(range(ranks), ranks))
    return [Seat(rank, order, segment_bytes, ride_bytes) for rank in range(ranks)]


def play(schedules):
    """What each rank keeps, by (chunk, segment); and how many segments each sends.

    A value is a sum of 4**rank, so a contribution that counts twice shows.
    """
    wires, kept, sent = defaultdict(deque), [{} for _ in schedules], [0] * len(schedules)

    def walk(rank):
        for _, (chunk, source, target, flags), segment in schedules[rank].moves():
            value = 4**rank if flags & READ else 0
            if source != NOBODY:
                while not wires[source, rank]:
                    yield False
                their_segment, wide, partial = wires[source, rank].popleft()
                assert (their_segment, wide) == (segment, bool(flags & WIDE_IN))
                value += partial
            if flags & KEEP:
                assert (chunk, segment) not in kept[rank]
                kept[rank][chunk, segment] = value
            if flags & FINISH:
                assert value == everyone
            if target != NOBODY:
                wires[rank, target].append((segment, bool(flags & WIDE_OUT), value))
                sent[rank] += 1
            yield True

    everyone = all_of(len(schedules))
    walkers = {rank: walk(rank) for rank in schedules[0].order}
    while walkers:
        steps = {rank: next(walker, None) for rank, walker in walkers.items()}
        assert any(step is not False for step in steps.values()), "deadlock"
        walkers = {rank: walkers[rank] for rank, step in steps.items() if step is not None}
    assert not any(wires.values())
    return kept, sent


def all_of(ranks):
    return (4**ranks - 1) // 3


@pytest.mark.parametrize("ranks", [*range(1, 65), 1024])
def test_allreduce(ranks):
    segments = 3 if ranks <= 64 else 1
    cut = cut_of([[2 * segments]] * ranks)
    kept, sent = play([_plan.allreduce(seat, cut) for seat in seats(ranks)])
    total = all_of(ranks)
    expected = {(chunk, segment): total for chunk in range(ranks) for segment in range(segments)}
    assert all(each == expected for each in kept)
    # The data is ranks * segments equal segments, so this is 2(N-1)/N of it.
    assert sent == [2 * (ranks - 1) * segments] * ranks


@pytest.mark.parametrize("ranks", [*range(1, 65), 1024])
def test_the_other_collectives(ranks):
    cut, everyone = cut_of([[2]] * ranks), seats(ranks)
    kept, _ = play([_plan.reduce_scatter(seat, cut) for seat in everyone])
    assert kept == [{(rank, 0): all_of(ranks)} for rank in range(ranks)]
    kept, _ = play([_plan.all_gather(seat, cut) for seat in everyone])
    assert kept == [{(rank, 0): 4**rank for rank in range(ranks)}] * ranks
    if ranks <= 64:
        kept, _ = play([_plan.broadcast(seat, cut_of([[4]]), ranks // 2) for seat in everyone])
        assert kept == [{(0, 0): 4 ** (ranks // 2), (0, 1): 4 ** (ranks // 2)}] * ranks
        kept, _ = play([_plan.all_to_all(seat, cut, cut) for seat in everyone])
        assert kept == [{(ranks + rank, 0): 4**rank for rank in range(ranks)}] * ranks


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_small_payloads_are_folded_in_the_order_of_the_ring(ranks):
    cut, everyone = cut_of([[1]] * ranks), seats(ranks)
    stages = [_plan.reduce_scatter(seat, cut).stages for seat in everyone]
    small = _plan.allreduce(everyone[0]._replace(ride_bytes=4 * ranks), cut)
    assert not small.stages
    assert sorted(fold.chunk for fold in small.folds) == list(range(ranks))
    for chunk, first, count in small.folds:
        stops = [small.order[(first + hop) % ranks] for hop in range(count)]
        assert [stages[rank][hop].chunk for hop, rank in enumerate(stops)] == [chunk] * ranks


@given(
    tensors=st.lists(st.tuples(st.integers(0, 9), st.sampled_from([1, 2, 4, 16])), min_size=1),
    ranks=st.integers(1, 5),
    outer=st.integers(0, 3),
    inner=st.integers(1, 3),
    segment_bytes=st.integers(16, 99),
)
def test_segments_cover_each_element_once(tensors, ranks, outer, inner, segment_bytes):
    lengths, itemsizes = zip(*tensors)
    cut = cut_of(_plan.balanced(lengths, ranks), itemsizes, outer, inner)
    schedule = _plan.allreduce(seats(ranks, segment_bytes)[0], cut)
    seen = [np.zeros(outer * length * inner, int) for length in lengths]
    for chunk, segments in enumerate(schedule.segments):
        for segment in range(segments):
            filled = 0
            for region, first, count in schedule.pieces(chunk, segment):
                assert filled % itemsizes[region.tensor] == 0
                filled += count * itemsizes[region.tensor]
                row, column = np.divmod(np.arange(first, first + count), region.width)
                seen[region.tensor][region.input_offset + row * region.input_stride + column] += 1
            assert 0 < filled <= segment_bytes
    assert all((each == 1).all() for each in seen)


def test_a_plan_does_not_grow_with_the_data():
    small, huge = (_plan.allreduce(seats(4)[0], cut_of([[n]] * 4)) for n in (10, 2**40))
    assert (small.regions.nbytes, small.stages) == (huge.regions.nbytes, huge.stages)
