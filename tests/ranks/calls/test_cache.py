"""A call that differs from a cached one in a single fact is not taken for it."""

import numpy as np
import pytest

import ringcoll as rc


def test_a_name_is_compared_on_repeats(ring, rank, needs):
    needs(2)
    x = np.ones(3)
    for name in (None, "a", "b", "\ud800", ""):
        rc.allreduce(x, name=name, comm=ring)
    for usual, odd in (("a", "b"), ("a", None), (None, ""), ("\ud800", "a")):
        with pytest.raises(rc.MismatchError, match="name="):
            rc.allreduce(x, name=odd if rank == 1 else usual, comm=ring)


def test_a_bad_out_is_refused_after_a_good_one():
    memory, frozen = np.ones(16), np.ones(8)
    frozen.flags.writeable = False
    x = memory[:8]
    for out, message in ((frozen, "read-only"), (memory[1:9], "overlaps")):
        rc.allreduce(x, out=memory[8:])
        with pytest.raises(ValueError, match=message):
            rc.allreduce(x, out=out)
    a, b, c, d = np.ones((4, 8))
    for outs in ([c, c], [b, d]):
        rc.grouped_allreduce([a, b], out=[c, d])
        with pytest.raises(ValueError, match="overlaps"):
            rc.grouped_allreduce([a, b], out=outs)


def test_options_that_are_changed_in_place(rank, size):
    root, sizes = np.array(0), np.zeros(size, int)
    for owner in (0, 0, size - 1, 0):
        root[...], sizes[:] = owner, 4 * (np.arange(size) == owner)
        assert rc.broadcast(rank, root) == owner
        assert len(rc.reduce_scatter(np.ones(4), sizes=sizes)) == sizes[rank]


def test_out_may_list_its_keys_in_another_order(size):
    xs = {"a": np.full(2, 1), "b": np.full(2, 10)}
    for _ in range(2):
        out = rc.grouped_allreduce(xs, out={"b": np.zeros(2, int), "a": np.zeros(2, int)})
        assert (out["a"][0], out["b"][0]) == (size, 10 * size)


def test_lengths_that_each_rank_has_had_before_but_never_together(ring, rank, size):
    for lengths in ([1] * size, [2] * size, [1 + each % 2 for each in range(size)]):
        result = rc.all_gather(np.full(lengths[rank], rank), comm=ring)
        assert result.tolist() == np.repeat(range(size), lengths).tolist()


def test_a_closed_ring_repeats_nothing():
    ring, x = rc.Ring(), np.ones(3)
    rc.allreduce(x, comm=ring)
    ring.close()
    with pytest.raises(rc.RingError, match="closed"):
        rc.allreduce(x, comm=ring)
