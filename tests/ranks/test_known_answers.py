import numpy as np
import pytest
import reference
from reference import BFLOAT16, assert_same_bits, random_array

import ringcoll as rc


def test_reduce_scatter_along_columns(ring, rank, needs):
    needs(2, 2)
    x = np.array([[1, 2, 3, 4], [5, 6, 7, 8]])
    expected = [[[2, 4], [10, 12]], [[6, 8], [14, 16]]]
    assert rc.reduce_scatter(x, 1, comm=ring).tolist() == expected[rank]
    expected = [[[11, 22], [55, 66]], [[33, 44], [77, 88]]]
    assert rc.reduce_scatter(x * 10**rank, 1, comm=ring).tolist() == expected[rank]


def test_reduce_scatter_on_four(ring, rank, needs):
    needs(4, 4)
    expected = [[4, 8], [12, 16], [20, 24], [28, 32]]
    assert rc.reduce_scatter(np.arange(1, 9), comm=ring).tolist() == expected[rank]
    x = np.arange(32 * 128, dtype=np.float32).reshape(1, 1, 32, 128)
    assert_same_bits(rc.reduce_scatter(x, 3, comm=ring), 4 * x[..., 32 * rank : 32 * rank + 32])


def test_grouped_average_of_mixed_dtypes(ring, rank, needs):
    needs(4, 4)
    xs = [np.float32([rank, 0]), np.float16([0, rank])]
    single, half = rc.grouped_allreduce(xs, op=rc.Average, comm=ring)
    assert_same_bits(single, np.float32([1.5, 0]))
    assert_same_bits(half, np.float16([0, 1.5]))


@pytest.mark.parametrize("repeats", [1, 100])
def test_half_average_neither_overflows_nor_underflows(ring, repeats):
    x = np.float16([60000, 2**-24] * repeats)
    assert_same_bits(rc.allreduce(x, op=rc.Average, comm=ring), x)


def test_bfloat16_is_rounded_once(ring, rank, needs):
    needs(3, 3)
    x = np.full(99, [256, 1, 1][rank], BFLOAT16)
    assert rc.allreduce(x, comm=ring).tolist() == [258] * 99
    assert 256 in rc.allreduce(x, wide=False, comm=ring).tolist()


def test_grouping_does_not_change_the_bits(ring, rank):
    x = random_array(rank, (11, 13), "f")
    alone = rc.allreduce(x, comm=ring)
    for before, after in [(0, 1), (3, 0), (5, 7)]:
        others = [random_array(n, 17 * n, "edb"[n % 3]) for n in range(before + after)]
        group = [*others[:before], x, *others[before:]]
        assert_same_bits(rc.grouped_allreduce(group, comm=ring)[before], alone)
    chunk = rc.reduce_scatter(x.ravel(), sizes="balanced", comm=ring)
    assert_same_bits(rc.all_gather(chunk, comm=ring), alone.ravel())
    assert_same_bits(rc.allreduce(x), alone)


def test_integers_wrap_and_bools_mean_any(ring, rank, size):
    assert rc.allreduce(np.uint8([255]), comm=ring) == 255 * size % 256
    assert rc.allreduce(np.int64([2**63 - 1]), comm=ring).view("Q") == (2**63 - 1) * size % 2**64
    assert rc.allreduce(np.uint64([2**63 if rank == 0 else 1]), op="max", comm=ring) == 2**63
    assert rc.allreduce([rank == 0, False], comm=ring).tolist() == [True, False]


@pytest.mark.parametrize("dtype", reference.FLOATS, ids=str)
@pytest.mark.parametrize("op", [rc.Min, rc.Max])
def test_nan_propagates(ring, rank, size, op, dtype):
    x = np.where(np.arange(20 * size) % size == rank, np.nan, rank).astype(dtype)
    assert np.isnan(rc.allreduce(x, op=op, comm=ring)).all()


ADASUM = {
    2: ([1.9333333333333336, 1.8666666666666667, 0.6666666666666667], [1, -2, 1]),
    4: (
        [3.6529771436480973, 0.03917901142282587, 6.668393125985463],
        [1.895548497237731, -3.791096994475462, 0.428248780058909],
    ),
}


def test_adasum_as_recorded_from_horovod(ring, rank, size):
    if size not in ADASUM:
        pytest.skip("recorded on 2 and 4 ranks")
    xs = [np.float64([1 + rank, 2 - rank, rank**2]), np.float64([rank, -2 * rank, rank % 2])]
    results = rc.grouped_allreduce(xs, op=rc.Adasum, comm=ring)
    np.testing.assert_allclose(results, ADASUM[size], rtol=1e-13)
    assert_same_bits(rc.allreduce(xs[0], op=rc.Adasum, comm=ring), results[0])


@pytest.mark.parametrize("dtype", reference.dtypes_for("adasum"), ids=str)
def test_adasum_of_equal_inputs_changes_nothing(ring, dtype):
    x = random_array(0, 45, dtype)
    assert_same_bits(rc.allreduce(x, op=rc.Adasum, comm=ring), x)
