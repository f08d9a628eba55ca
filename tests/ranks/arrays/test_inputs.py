"""What may be passed, and what comes back."""

import collections

import numpy as np
import pytest
import reference
from mpi4py import MPI
from reference import assert_same_bits, random_array

import ringcoll as rc


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.T,
        lambda x: x[1:, ::2],
        lambda x: x[::-1],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: x.astype(">f8"),
        lambda x: x[0, 0, ...],
        lambda x: x[:0],
        lambda x: x[0, :1],
    ],
)
def test_layouts(ring, rank, size, arrange):
    inputs = [arrange(random_array(r, (4, 5), "d")) for r in range(size)]
    result = rc.allreduce(inputs[rank], comm=ring)
    assert result.dtype == inputs[rank].dtype
    assert_same_bits(result.astype("d"), reference.allreduce([x.astype("d") for x in inputs]))


def test_big_endian_in_place_on_one_rank(ring, rank, size):
    x = np.array([1, 258], ">i4" if rank == 0 else "<i4")
    assert rc.allreduce(x, out=x, comm=ring).tolist() == [size, 258 * size]


def test_a_list_of_arrays_is_one_tensor_unless_grouped(ring, size):
    for _ in range(2):
        assert_same_bits(rc.allreduce([np.ones(2)] * 3, comm=ring), np.full((3, 2), float(size)))


def test_the_container_comes_back(ring, size):
    Pair = collections.namedtuple("Pair", "a b")
    x, empty = np.ones(2), np.ones((0, 3))
    groups = [[], (), {}, [x, empty], (x, empty), Pair(x, empty), collections.OrderedDict(b=x, a=x)]
    for xs in groups * 2:
        results = rc.grouped_allreduce(xs, comm=ring)
        assert (type(results), len(results)) == (type(xs), len(xs))
        for key in xs if isinstance(xs, dict) else range(len(xs)):
            assert_same_bits(results[key], xs[key] * size)


def test_dicts_match_by_key(ring, rank, size):
    items = [("a", np.ones(2)), (3, np.full(2, 10.0)), ((1, "c"), np.full(2, 100.0))]
    xs = dict(items[rank % 3 :] + items[: rank % 3])
    results = rc.grouped_allreduce(xs, comm=ring)
    assert list(results) == list(xs)
    assert all((results[key] == size * x).all() for key, x in items)
    assert rc.grouped_allreduce(xs, out=xs, comm=ring) is xs
    assert xs[3].tolist() == [10 * size] * 2


@pytest.mark.parametrize("count", [2, 500])
def test_a_repeated_tensor_is_reduced_once(ring, rank, size, count):
    separate = [np.ones(count) for _ in range(3)]
    rc.grouped_allreduce(separate, out=separate, comm=ring)
    for only_here in (False, True):
        x, y = np.ones(count), np.ones(count)
        xs = [x, y, np.ones(count) if only_here and rank else x[:]]
        rc.grouped_allreduce(xs, out=xs, comm=ring)
        assert all((each == size).all() for each in xs)


def test_interleaved_views_do_not_overlap(ring, size):
    both = np.ones(20)
    rc.allreduce(both[::2], out=both[1::2], comm=ring)
    assert both.tolist() == [1, size] * 10


def test_ways_to_name_an_op(rank, size):
    spellings = {
        sum(range(1, size + 1)): [rc.Sum, "sum", "SUM", MPI.SUM, np.add],
        (size + 1) / 2: [rc.Average, "Average", "mean", "avg"],
        np.prod(range(1, size + 1)): [rc.Product, "prod", MPI.PROD, np.multiply],
    }
    cases = [*spellings.items(), (1, [rc.Min, MPI.MIN]), (size, ["max", MPI.MAX, np.maximum])]
    for expected, ops in cases:
        for turn in range(len(ops)):
            assert rc.allreduce(rank + 1.0, op=ops[(turn + rank) % len(ops)]) == expected
    assert rc.allreduce(1 << rank, op=MPI.BOR) == 2**size - 1
    assert rc.allreduce([1, int(rank > 0)], op=MPI.LAND).tolist() == [1, 0]


def test_a_changed_list_of_sizes_is_seen(rank, size):
    sizes = [0] * size
    for owner in (0, size - 1, 0):
        sizes[:] = [4 * (each == owner) for each in range(size)]
        assert len(rc.reduce_scatter(np.ones(4), sizes=sizes)) == sizes[rank]


def test_numpy_error_settings_do_not_apply(ring, needs):
    needs(2)
    with np.errstate(all="raise"):
        assert np.isinf(rc.allreduce(np.full(99, 3e38, "f"), comm=ring)).all()


@pytest.mark.parametrize("count", [1, 2, 3, 7, 50])
def test_small_groups_of_every_element_size_in_any_order(ring, rank, size, count):
    for dtypes in ("bDeFd", "Dbf", "fD", "ebDDi"):
        tensors = [
            [random_array([at, r], count + at, d) for r in range(size)]
            for at, d in enumerate(dtypes)
        ]
        results = rc.grouped_allreduce([each[rank] for each in tensors], comm=ring)
        for result, inputs in zip(results, tensors):
            assert_same_bits(result, reference.allreduce(inputs))
