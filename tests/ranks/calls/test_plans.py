"""Calls share a plan whatever their shapes, and none is taken for an earlier one."""

import gc
import sys
import weakref
from collections import OrderedDict, defaultdict, namedtuple
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import ringcoll as rc

Pair = namedtuple("Pair", "first second")


@contextmanager
def python_calls():
    """The modules whose functions run meanwhile."""
    modules = set()
    sys.setprofile(
        lambda frame, event, _: event == "call" and modules.add(frame.f_globals["__name__"])
    )
    try:
        yield modules
    finally:
        sys.setprofile(None)


def ramp(length, rank):
    return np.arange(length) + 1000.0 * rank


def test_a_thousand_lengths_make_one_plan(size):
    with rc.Ring() as ring:
        for length in range(1000):
            assert (rc.allreduce(np.ones(length), comm=ring) == size).all()
        assert ring._communicator.planner.plan.cache_info().misses == 1


def test_new_shapes_keys_and_names_are_described_in_c(rank, size, needs):
    needs(2)
    if rc.stats().kernels == "numpy":
        pytest.skip("needs the C extension")

    def step(n):
        x, table = ramp(n * size, rank), np.ones((3, n + 1))
        rc.allreduce(x, name=str(n), out=x)
        rc.allreduce([1.0] * (n + 1))
        rc.reduce_scatter(ramp(n, rank), sizes="balanced")
        rc.all_gather(ramp(n + rank, rank), return_sizes=True)
        rc.all_to_all(ramp(n + rank, rank), sizes=np.bincount([rank] * (n + rank), minlength=size))
        rc.broadcast(None if rank else x)
        rc.scatter(None if rank else x)
        rc.scan(x, exclusive=True, op="MAX".lower())
        rc.grouped_broadcast(OrderedDict(a=x, b=Pair(n, 0.5)))
        rc.grouped_allreduce({f"key {n}": x, n: [table, n], ("a", n): table.T})
        rc.grouped_allreduce(columns := list(table.T), out=columns)

    for n in (0, 1, 5000):  # each algorithm's schedule
        step(n)
    with python_calls() as modules:
        for n in range(2, 60):
            step(n)
    assert not {"ringcoll._calls.describe", "ringcoll._calls.plan"} & modules


@pytest.mark.parametrize("link", ["auto", "mpi"])
@pytest.mark.parametrize("kernels", ["auto", "numpy"], ids=["all in C", "rank 1 in Python"])
def test_lengths_that_change_come_back_and_outgrow_a_note(rank, size, link, kernels):
    draw = np.random.default_rng(5)
    tables = [draw.integers(0, most, (count, size)) for count in (1, 3, 70) for most in (1, 4, 900)]
    tables += [np.full_like(table, 3) for table in tables]
    with rc.Ring(link=link, kernels=kernels if rank == 1 else "auto") as ring:
        for table in map(tables.__getitem__, draw.integers(0, len(tables), 80)):
            keys = sorted(range(len(table)), reverse=rank % 2 == 1)
            xs = {f"key {key}": ramp(table[key, rank], rank) for key in keys}
            results = rc.grouped_all_gather(xs, comm=ring)
            assert list(results) == list(xs)
            for key in keys:
                expected = np.concatenate(list(map(ramp, table[key], range(size))))
                assert np.array_equal(results[f"key {key}"], expected)

            x = ramp(table[0].sum(), 0).astype("fd"[len(table) % 2])
            part = rc.scatter(None if rank else x, sizes=None if rank else table[0], comm=ring)
            assert part.dtype == x.dtype
            assert np.array_equal(rc.all_gather(part, comm=ring), x)


def test_a_result_has_the_structure_of_its_own_call():
    x = np.ones(2)
    moved = OrderedDict(a=x, b=Pair(x, 1))
    moved.move_to_end("a")
    for xs in (
        moved,
        defaultdict(list, a=x),
        {("w",): x},
        {"w": (x,)},
        {"w": [x]},
        {1: x},
        {"1": x},
        {True: x},
        {1.0: x},
    ):
        for _ in range(2):
            assert repr(rc.grouped_allreduce(xs, op="min")) == repr(xs)


def test_an_input_at_the_start_of_out_is_not_its_first_columns(rank, size, needs):
    needs(2)
    out = np.zeros((2, 3 * size))
    x = out.reshape(-1)[3 * rank :][:6].reshape(2, 3)
    with pytest.raises(ValueError, match="partly overlaps"):
        rc.all_gather(x, axis=1, out=out)


@pytest.mark.parametrize("dtype", ["i1", "S3", "f8,i2"])
def test_a_result_has_the_dtype_of_its_own_call(ring, rank, dtype):
    for metadata in ({"enum": "RED"}, {"enum": "CAT"}, None):
        x = np.zeros(2, np.dtype(dtype, metadata=metadata) if metadata else dtype)
        assert rc.all_gather(x, comm=ring).dtype.metadata == metadata
        assert rc.broadcast(None if rank else x, comm=ring).dtype.metadata == metadata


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


def test_a_dict_is_not_a_list(rank, needs):
    needs(2)
    with pytest.raises(rc.MismatchError, match=r"0\[0\] in a dict"):
        rc.grouped_allreduce([{0: np.ones(2)} if rank else [np.ones(2)]])
    rc.barrier()


@pytest.mark.parametrize("op", ["no", "mean"])
def test_a_refused_call_keeps_nothing(ring, op):
    x = np.ones(2, int)
    alive = weakref.ref(x)
    gc.disable()
    try:
        with suppress(TypeError, ValueError):
            rc.allreduce(x, op=op, comm=ring)
        del x
        assert alive() is None
    finally:
        gc.enable()


def test_the_others_blame_a_root_whose_out_does_not_fit(ring, rank, size):
    with pytest.raises(rc.PeerError if rank else ValueError, match=r"result has \(2,\)"):
        rc.scatter(None if rank else np.ones(2 * size), out=np.ones(3), comm=ring)
