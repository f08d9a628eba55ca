"""rc.exact against Fraction. Every rank draws the whole, and takes a random part of it."""

import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from exact_reference import (
    COMPLEXES,
    KINDS,
    REALS,
    assert_same,
    exact_dot,
    exact_sum,
    hard_values,
    real_of,
)
from reference import BFLOAT16, LAYOUTS

import ringcoll as rc
from ringcoll.exact import _reductions

RANK, SIZE = rc.rank(), rc.size()
DTYPES = REALS + COMPLEXES
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def ring():
    """The odd ranks do without C."""
    with rc.Ring(kernels="numpy" if RANK % 2 else "auto") as ring:
        yield ring


def cutter(rng, length, axis=0):
    """Gives this rank's part, which may be empty, in a layout of this rank's own choice."""
    cuts = np.sort(rng.choice([0, length, *rng.integers(0, length + 1, 2 * SIZE)], SIZE - 1))
    choices = iter(rng.integers(0, 1000, (9, SIZE))[:, RANK])

    def own(x):
        part, choice = np.split(x, cuts, axis)[RANK], next(choices)
        swaps = choice % 5 == 0 and x.dtype != BFLOAT16
        return LAYOUTS[choice % len(LAYOUTS)](
            part.astype(x.dtype.newbyteorder()) if swaps else part
        )

    return own


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_against_fractions(ring, dtype):
    rng = np.random.default_rng([DTYPES.index(dtype), SIZE])
    for kind in KINDS:
        for count in (0, 1, 10, 150):
            x, y = (hard_values(rng, each, count, dtype) for each in (kind, "plain"))
            own = cutter(rng, count)
            assert_same(rc.exact.sum(own(x), comm=ring), exact_sum(x))
            assert_same(rc.exact.mean(own(x), comm=ring), exact_sum(x, count))
            assert_same(rc.exact.dot(own(x), own(y), comm=ring), exact_dot(x, y))
            conjugate = x.conj() if dtype.kind == "c" else x
            assert_same(rc.exact.vdot(own(x), own(y), comm=ring), exact_dot(conjugate, y))
            square = complex(exact_dot(conjugate, x)).real
            root = np.array(np.sqrt(square)).astype(real_of(dtype))
            assert_same(rc.exact.norm(own(x), comm=ring), root)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_axis_in_blocks_of_any_size(ring, dtype, monkeypatch):
    rng = np.random.default_rng([DTYPES.index(dtype), SIZE])
    for kind, shape in zip(KINDS * 2, [(40,), (40, 3), (3, 20, 2), (2, 3, 4), (0, 3), (3, 0)] * 3):
        monkeypatch.setattr(_reductions, "_MOST_COLUMNS", int(rng.choice([1, 4, 50])))
        monkeypatch.setattr(_reductions, "_MOST_TERMS", int(rng.choice([50, 1000])))
        axis = int(rng.integers(-len(shape), len(shape)))
        x = hard_values(rng, kind, math.prod(shape), dtype).reshape(shape)
        own, columns = cutter(rng, shape[axis], axis), np.moveaxis(x, axis, -1)
        for function, divisor in ((rc.exact.sum, 1), (rc.exact.mean, shape[axis])):
            expected = np.empty(columns.shape[:-1], dtype)
            for index in np.ndindex(expected.shape):
                expected[index] = exact_sum(columns[index], divisor)
            assert_same(function(own(x), axis, comm=ring), expected)
        assert_same(rc.exact.sum(own(x), comm=ring), exact_sum(x))
        conjugate = x.conj() if dtype.kind == "c" else x
        assert_same(rc.exact.vdot(own(x), own(x), comm=ring), exact_dot(conjugate, x))


def test_a_long_array_gives_fsum(ring):
    rng = np.random.default_rng(0)
    x = rng.normal(size=700_001) * 10 ** rng.uniform(-12, 12, 700_001)
    own = cutter(rng, len(x))
    assert rc.exact.sum(own(x), comm=ring) == math.fsum(x)
    assert rc.exact.dot(own(x), own(x[::-1]), comm=ring) == math.fsum(x * x[::-1])


def peak_bytes(function):
    """After the function's result."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_million_columns_take_little_memory(extension):
    x = np.broadcast_to(np.arange(1e6).astype(">f8"), (3, 1_000_000))
    total, peak = peak_bytes(lambda: rc.exact.sum(x, axis=0))
    assert (total == 3 * SIZE * x[0]).all() and peak < total.nbytes + (16 << 20)


def test_pythons_values_and_labelled_ones():
    assert repr(rc.exact.sum(0.5)) == repr(0.5 * SIZE)
    assert_same(rc.exact.sum([0.5] * RANK), SIZE * (SIZE - 1) / 4)
    table = pd.DataFrame({"a": [1.0], "b": [2.0]}, index=[f"row {RANK}"])
    assert rc.exact.mean(table, axis=0).tolist() == [1, 2]
    with pytest.raises(ValueError, match="different labels"):
        rc.exact.dot(table.iloc[0], table.iloc[0][::-1])
    with pytest.raises(ValueError, match="different labels"):
        rc.exact.dot(series := pd.Series([1.0, 2.0]), series[::-1])
    assert rc.exact.dot(series[::-1], [1.0, 0.0]) == 2 * SIZE


@pytest.mark.parametrize("start", [0, 5])
def test_a_long_index_takes_little_memory(start, extension):
    series = pd.Series(np.ones(400_000))[start:]
    assert peak_bytes(lambda: rc.exact.sum(series))[1] < 4 << 20


GOOD = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: rc.exact.sum(GOOD.astype(int), 0), TypeError, "but not int64"),
        (lambda: rc.exact.sum(GOOD.astype("g"), 0), TypeError, "an exact sum takes float16"),
        (lambda: rc.exact.sum(np.ma.masked_array(GOOD), 0), TypeError, "mask"),
        (lambda: rc.exact.sum(GOOD, 2), ValueError, "axis 2 is out of range"),
        (lambda: rc.exact.sum(GOOD, (0, 1)), TypeError, "axis must be an integer"),
        (lambda: rc.exact.sum(GOOD, 0, name=3), TypeError, "name must be a string"),
        (lambda: rc.exact.dot(GOOD, GOOD), ValueError, "dot takes vectors"),
        (lambda: rc.exact.vdot(GOOD, GOOD.T), ValueError, "y has"),
        (lambda: rc.exact.vdot(GOOD, GOOD.astype("f")), TypeError, "y has float32"),
    ],
)
def test_one_ranks_bad_argument_reaches_all(call, error, text):
    with pytest.raises(rc.PeerError if RANK else error, match=text):
        rc.exact.sum(GOOD, 0) if RANK else call()
    assert rc.exact.sum(GOOD) == 6 * SIZE


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: rc.exact.sum(GOOD.astype("f"), 0), "exact.sum of float32"),
        (lambda: rc.exact.mean(GOOD, 0), "exact.mean of float64"),
        (lambda: rc.exact.sum(GOOD.T, 1), "along axis 1"),
        (lambda: rc.exact.sum(GOOD[:, :2], 0), r"shape \(2,\)"),
        (lambda: rc.exact.sum(GOOD), "along axis 0"),
        (lambda: rc.exact.sum(GOOD, 0, name="other"), "other"),
        (
            lambda: rc.exact.sum(pd.DataFrame(GOOD, columns=list("xyz")), 0),
            r"labelled \['x', 'y', 'z'",
        ),
        (lambda: rc.allreduce(np.zeros(71, np.int64)), "called allreduce"),
    ],
)
def test_ranks_that_disagree(call, text, needs):
    needs(2)
    with pytest.raises(rc.MismatchError, match=text) as raised:
        call() if RANK == SIZE - 1 else rc.exact.sum(GOOD, 0)
    assert raised.value.ranks == [SIZE - 1] and rc.exact.sum(GOOD) == 6 * SIZE


def test_it_waits_for_a_submitted_call_that_writes_its_input():
    x = np.ones(100_000)
    future = rc.submit(rc.allreduce, x, out=x)
    assert rc.exact.mean(x) == SIZE and future.done()
    assert rc.submit(rc.exact.mean, x).result() == SIZE
