"""Element arithmetic in NumPy. csrc/loops_body.h must give the same bits."""

import numpy as np

from ringcoll._arrays.elements import BFLOAT16, Array, Element
from ringcoll._ops import MaxLoc, MinLoc, Op, Product

_X87_VALUE_BYTES = 10


def widen(values: Array) -> Array:
    """Half-precision storage as float32."""
    if values.dtype == BFLOAT16.storage:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def narrow(values: Array, element: Element) -> Array:
    """float32 rounded to the nearest half-precision value, ties to even."""
    if element is not BFLOAT16:
        return values.astype(element.storage)
    bits = values.view(np.uint32)
    rounded = bits + (0x7FFF + ((bits >> 16) & 1))
    # Rounding could carry a NaN's payload into infinity.
    return (np.where(np.isnan(values), bits | 0x400000, rounded) >> 16).astype(np.uint16)


def combine(
    op: Op, element: Element, partial: Array, own: Array, divisor: int, stay_wide: bool
) -> Array:
    """op(partial, own) / divisor, as a new array."""
    if op in (MaxLoc, MinLoc):
        return _locate(op, partial, own)
    if element.is_half:
        partial, own = widen(partial), widen(own)
    result = np.empty(own.shape, own.dtype)
    if op == Product and own.dtype.kind == "c":
        # NumPy's own loop fuses multiply and add on some processors.
        result.real = partial.real * own.real - partial.imag * own.imag
        result.imag = partial.real * own.imag + partial.imag * own.real
    else:
        op.ufunc(partial, own, out=result)
    if divisor != 1:
        parts = result.view(result.real.dtype)
        parts /= parts.dtype.type(divisor)
    if element.is_half and not stay_wide:
        return narrow(result, element)
    clear_padding(result)
    return result


def _locate(op: Op, first: Array, second: Array) -> Array:
    """The better of each pair. A NaN is best, as in argmax, and a tie takes the lower index."""
    (a, a_index), (b, b_index) = (
        [x[name] for name in x.dtype.names or ()] for x in (first, second)
    )
    a_nan, b_nan = a != a, b != b
    tie = (a == b) | (a_nan & b_nan)
    second_wins = np.where(tie, b_index < a_index, op.ufunc(b, a) | b_nan)
    whole = np.dtype((np.void, first.itemsize))  # so that the padding is the same on every rank
    return np.where(second_wins, second.view(whole), first.view(whole)).view(first.dtype)


def clear_padding(values: Array) -> None:
    """Zero the unused bytes of x87 long doubles, which would differ from rank to rank."""
    if values.dtype.char in "gG" and np.finfo(values.dtype).nmant == 63:
        as_bytes = values.view(np.uint8).reshape(-1, values.real.itemsize)
        as_bytes[:, _X87_VALUE_BYTES:] = 0
