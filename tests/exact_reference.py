"""Hard inputs for exact sums, and their results by way of Fraction."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
from reference import HALVES

REALS = [*HALVES, np.dtype(np.float32), np.dtype(np.float64)]
COMPLEXES = [np.dtype(np.complex64), np.dtype(np.complex128)]
KINDS = ["plain", "wide", "decades", "cancelling", "tie", "subnormal", "huge", "special", "equal"]


def real_of(dtype):
    return np.zeros(0, dtype).real.dtype if dtype.kind == "c" else dtype


def hard_values(rng, kind, count, dtype):
    if dtype.kind == "c":
        return hard_values(rng, kind, 2 * count, real_of(dtype)).view(dtype)
    info = ml_dtypes.finfo(dtype)
    least, most, bits = info.minexp - info.nmant, info.maxexp, info.nmant + 1
    middle = rng.integers(least, most)
    low, high = {
        "wide": (least, most),
        "cancelling": (least, most),
        "decades": (middle - rng.integers(40, 200), middle + 1),
        "subnormal": (least, info.minexp + 3),
        "huge": (most - rng.integers(1, 6), most + 1),
    }.get(kind, (-3, 3))
    fractions = rng.integers(1 - 2**bits, 2**bits, count) / 2**bits
    values = np.ldexp(fractions, rng.integers(low, high, count))
    if kind == "equal":  # so that the partial sums are as large as they can be
        values[:] = np.ldexp(rng.choice([-1, 1]) * (1 - 2.0**-bits), middle)
    if kind in ("cancelling", "tie"):
        values = values.astype(dtype).astype(float)
        values[count // 2 :] = 0
        values[count // 2 :][: count // 2] = -values[: count // 2]
    if kind == "tie" and count >= 8:
        # A number, half of its last place, and perhaps the least that can tip the balance.
        place = max(middle, least + bits + 1)
        tie = np.ldexp([2**bits - rng.integers(1, 3), 0.5], place - bits)
        values[count // 2 :][:3], values[:3] = 0, [*tie, np.ldexp(rng.integers(-1, 2), least)]
        values *= rng.choice([-1, 1])
    if kind == "special" and count:
        values[rng.integers(0, count, 2)] = rng.choice([np.inf, np.inf, -np.inf, np.nan, -0.0], 2)
    return rng.permutation(values).astype(dtype)


def nearest(terms, dtype, divisor=1):
    """Of real terms' sum over the divisor, as a float."""
    terms = np.asarray(terms).astype(float).ravel().tolist()
    if not divisor or (odd := [term for term in terms if not math.isfinite(term)]):
        return sum(odd) if divisor else math.nan
    if not (total := sum(map(Fraction, terms), Fraction()) / divisor):
        return 0.0
    info, size = ml_dtypes.finfo(dtype), abs(total)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    size = round(size / step) * step  # a tie goes to the even one
    return (math.inf if size >= 2**info.maxexp else float(size)) * (-1 if total < 0 else 1)


def from_parts(parts, dtype):
    return np.array(parts, float).astype(real_of(dtype)).view(dtype)[0]


def exact_sum(x, divisor=1):
    parts = (x.real, x.imag) if x.dtype.kind == "c" else (x,)
    return from_parts([nearest(part, part.dtype, divisor) for part in parts], x.dtype)


def exact_dot(x, y):
    if x.dtype.kind != "c":
        return exact_sum(x * y)
    real, imaginary = [x.real * y.real, -x.imag * y.imag], [x.real * y.imag, x.imag * y.real]
    return from_parts([nearest(terms, x.real.dtype) for terms in (real, imaginary)], x.dtype)


def assert_same(result, expected):
    """All NaNs count as one."""
    result, expected = np.asarray(result), np.asarray(expected)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert str(result.astype(complex).tolist()) == str(expected.astype(complex).tolist())
