"""Sums without rounding, in NumPy. csrc/exact.c is the twin, and comes to the same sums.

Every finite float is a whole multiple of 2**-1074. An *accumulator* holds such a multiple in a
column of int64: row r, a *limb*, counts 2**(32 r) of them. Limbs have spare bits, so ranks can add
their accumulators as plain integers, in any order. Two more rows tell of infinities, and a NaN
counts as one of each sign.
"""

import numpy as np

from ringcoll._front import (
    BFLOAT16,
    TYPE_CODES,
    Array,
    element_of,
    in_default_float_mode,
    narrow,
    widen,
)

LIMB_BITS, LIMBS = 32, 68  # enough for 2**63 of the largest float
PLUS_INFINITY, MINUS_INFINITY, ROWS = range(LIMBS, LIMBS + 3)
F16, BF16, F32, F64 = (TYPE_CODES[name] for name in ("float16", "bfloat16", "float32", "float64"))
_FORMATS = {F16: (5, 10), BF16: (8, 7), F32: (8, 23), F64: (11, 52)}  # bits of exponent, fraction
_HALVES = {F16: element_of(np.dtype(np.float16)), BF16: BFLOAT16}
_LIMB = (1 << LIMB_BITS) - 1


def exact_add(sums: Array, x: Array, y: Array | None, type: int, sign: int, /) -> tuple[int, int]:
    """Add `sign` times each column of `x`, or of `x * y`, to that of `sums`. A row of `x` may be
    one number. It returns a range of rows, outside which it has changed none."""
    with np.errstate(all="ignore"):
        terms = in_default_float_mode(_terms, x, y, type).reshape(len(x), sums.shape[1])
    bits, columns = terms.view(np.int64), np.arange(sums.shape[1])
    exponents, fractions = bits >> 52 & 2047, bits & (1 << 52) - 1
    signs, is_finite = (bits >> 63 | 1) * sign, exponents < 2047
    for row, wanted in ((PLUS_INFINITY, 1), (MINUS_INFINITY, -1)):
        sums[row] |= (~is_finite & ((fractions > 0) | (signs == wanted))).any(axis=0)
    values = (fractions | (exponents > 0).astype(np.int64) << 52) * signs * is_finite
    rows, shifts = np.divmod(np.maximum(exponents - 1, 0), LIMB_BITS)
    above = values >> (LIMB_BITS - shifts)
    for step, part in enumerate((values << shifts & _LIMB, above & _LIMB, above >> LIMB_BITS)):
        np.add.at(sums, (rows + step, columns), part)
    # Each limb keeps about 32 bits, so that any number of ranks can add theirs.
    carries = sums[: LIMBS - 1] + (1 << LIMB_BITS - 1) >> LIMB_BITS
    sums[: LIMBS - 1] -= carries << LIMB_BITS
    sums[1:LIMBS] += carries
    used = np.flatnonzero(sums.any(axis=1))
    return int(used.min(initial=ROWS)), int(used.max(initial=-1)) + 1


def _terms(x: Array, y: Array | None, type: int) -> Array:
    if half := _HALVES.get(type):  # whose products float32 holds exactly
        x = widen(x if y is None else narrow(widen(x) * widen(y), half))
    elif y is not None:
        x = x * y
    return x.astype(np.float64)


def exact_round(sums: Array, low: int, high: int, out: Array, type: int, divisor: int, /) -> None:
    """Write each column's sum over `divisor` to `out`. Only the rows in that range are in use."""
    bits = out.view(f"u{out.itemsize}")
    for column, words in enumerate(sums[low:high].T.tolist()):
        limbs = enumerate(words[: max(LIMBS - low, 0)], low)
        total = sum(limb << row * LIMB_BITS for row, limb in limbs)
        plus, minus = sums[LIMBS:ROWS, column].tolist()
        bits[column] = _nearest(total, divisor, plus, minus, *_FORMATS[type])


def _nearest(
    total: int, divisor: int, plus: int, minus: int, exponent_bits: int, fraction_bits: int
) -> int:
    """The float's bits. `plus` and `minus` tell of infinities."""
    infinity = (1 << exponent_bits) - 1 << fraction_bits
    if not divisor or (plus and minus):
        return infinity | 1 << fraction_bits - 1
    sign = bool(minus or (total < 0 and not plus)) << exponent_bits + fraction_bits
    if plus or minus:
        return sign | infinity
    # The places of the smallest subnormal, and of this result's last bit.
    least = 1074 + 2 - (1 << exponent_bits - 1) - fraction_bits
    last = max((abs(total) // divisor).bit_length() - 1 - fraction_bits, least)
    steps, rest = divmod(abs(total), step := divisor << last)
    steps += 2 * rest + steps % 2 > step
    return sign | min((last - least << fraction_bits) + steps, infinity)


def square_root(x: Array, type: int) -> Array:
    """Through float32, a half's root is still rounded correctly."""
    half = _HALVES.get(type)
    with np.errstate(all="ignore"):
        return in_default_float_mode(
            lambda: narrow(np.sqrt(widen(x)), half) if half else np.sqrt(x)
        )
