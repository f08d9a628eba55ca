"""The loops of exact sums, in each instruction set and in NumPy, against Fraction."""

import numpy as np
import pytest
from exact_reference import KINDS, REALS, assert_same, exact_sum, hard_values

from ringcoll._extension import native
from ringcoll.exact import _accumulators

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["avx512", "avx2", "portable", "numpy"])
def loops(request):
    if request.param == "numpy":
        yield _accumulators
        return
    if not (native and native.use_loops(request.param)):
        pytest.skip(f"needs the C extension, and a processor with {request.param}")
    yield native
    native.use_loops(None)


def result_of(loops, x, y=None, divisor=1):
    type, storage = (
        _accumulators.F16 + REALS.index(x.dtype),
        "H" if x.dtype.kind != "f" else x.dtype,
    )
    sums, out = np.zeros((_accumulators.ROWS, 1), np.int64), np.empty(1, x.dtype)
    rows = loops.exact_add(sums, x.view(storage), y if y is None else y.view(storage), type, 1)
    assert not sums[: rows[0]].any() and not sums[rows[1] :].any()
    loops.exact_round(sums, *rows, out.view(storage), type, divisor)
    return out[0]


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_sums_products_and_quotients(loops, dtype):
    rng = np.random.default_rng(REALS.index(dtype))
    for kind in KINDS:
        for count in (1, 2, 9, 15, 16, 23, 64, 64, 64, 100, 2048 + 17):
            x, y = hard_values(rng, kind, count, dtype), hard_values(rng, "plain", count, dtype)
            divisor = int(rng.choice([2, 3, 10, 2**40 + 1, 2**63 - 1]))
            assert_same(result_of(loops, x), exact_sum(x))
            if count < 2048:
                assert_same(result_of(loops, x[::-1], divisor=divisor), exact_sum(x, divisor))
                assert_same(result_of(loops, x, y), exact_sum(x * y))


def test_a_full_block_of_the_largest_terms_at_every_exponent(loops):
    for exponent in [*range(-1074, -960), *range(-40, 40), *range(990, 1025)]:
        x = np.full(2048, np.ldexp(1 - 2.0**-53, exponent) * (-1) ** exponent)
        assert_same(result_of(loops, x, divisor=2048), x[0])
