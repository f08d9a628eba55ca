"""Python's own numbers, strings and (value, index) pairs follow Python, and not NumPy.

A value travels as an array of one element if that is sure to give Python's result. If any rank's is
not, or the ranks' dtypes differ, they send each other the values themselves, and `reconcile` works
the result out in Python.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._algorithms.steps import Position
from ringcoll._algorithms.two_level import order_of
from ringcoll._arrays.elements import Array, element_of
from ringcoll._arrays.operands import PYTHON_SCALARS, PYTHON_VALUE, TENSOR, Operand, ends_in_zero
from ringcoll._calls.options import Signature
from ringcoll._ops import Adasum, Average, MaxLoc, MinLoc, Op, check_op, identity_of

_INT64, _FLOAT64, _PAIR = np.dtype(np.int64), np.dtype(np.float64), np.dtype("f8,i8")
_MOST_INT64 = 2**63 - 1
_LOCATING = (MaxLoc, MinLoc)

# As in arrays, a NaN wins Min and Max, and loses fmin and fmax.
_IN_PYTHON: dict[np.ufunc, Callable[[Any, Any], Any]] = {
    np.add: operator.add,
    np.multiply: operator.mul,
    np.minimum: lambda a, b: b if b < a or b != b else a,
    np.maximum: lambda a, b: b if b > a or b != b else a,
    np.fmin: lambda a, b: b if b < a or a != a else a,
    np.fmax: lambda a, b: b if b > a or a != a else a,
    np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor,
    np.logical_and: lambda a, b: bool(a and b),
    np.logical_or: lambda a, b: bool(a or b),
    np.logical_xor: lambda a, b: bool(a) != bool(b),
    np.gcd: math.gcd,
    np.lcm: math.lcm,
    np.less: lambda a, b: _locate(operator.lt, a, b),  # MinLoc
    np.greater: lambda a, b: _locate(operator.gt, a, b),  # MaxLoc
}


class IntegerRule(NamedTuple):
    """How Python's ints and bools travel as arrays."""

    most: int  # the largest magnitude that cannot overflow or round, if no rank's is larger
    dtype: np.dtype[Any] | None  # None leaves an int as int64, and a bool as bool


@lru_cache(maxsize=256)
def integer_rule(op: Op | None, ranks: int) -> IntegerRule:
    if op is None or op in _LOCATING:
        return IntegerRule(_MOST_INT64, None)
    try:
        check_op(op, element_of(_INT64))
    except TypeError:  # such as Average
        return IntegerRule(2**53 // ranks, _FLOAT64)
    if op.ufunc in (np.multiply, np.lcm):
        return IntegerRule(int(2 ** (62 / ranks)), _INT64)
    if op.ufunc in (np.add, np.gcd):
        return IntegerRule(_MOST_INT64 // ranks, _INT64)
    return IntegerRule(_MOST_INT64, None)


def is_python_value(value: Any, op: Op | None) -> bool:
    if type(value) in PYTHON_SCALARS:
        return True
    is_pair = isinstance(value, tuple | list) and len(value) == 2 and op in _LOCATING
    return is_pair and all(isinstance(member, Real) for member in value)


def read_python_value(value: Any, integers: IntegerRule) -> tuple[Operand, bool]:
    """And whether its array can stand for it. If not, the array only gives it a dtype."""
    kind = type(value)
    if kind in (int, bool):
        is_exact = abs(value) <= integers.most
        array = np.asarray(value if is_exact else 0, integers.dtype)
    elif isinstance(value, tuple | list):
        value = tuple(value)
        is_exact = list(map(type, value)) == [float, int] and abs(value[1]) <= _MOST_INT64
        array = np.array(value if is_exact else (0, 0), _PAIR)
    else:
        is_exact = not ends_in_zero(value)
        array = np.asarray(value if is_exact else kind())
    return Operand(value, array, element_of(array.dtype), PYTHON_VALUE), is_exact


class Own(NamedTuple):
    """A rank's Python value."""

    value: Any


class Other(NamedTuple):
    """A rank's array. A tensor gives no dtype, because a number has no part in its gradient."""

    dtype: np.dtype[Any] | None

    @classmethod
    def of(cls, operand: Operand) -> "Other":
        return cls(None if operand.kind is TENSOR else operand.array.dtype.newbyteorder("="))


Offer = Own | Other | None  # the last from a rank with no input


class Substitute(NamedTuple):
    """What takes an input's place when the call is made again."""

    value: Any
    result: Own | None = None  # in place of what the call then gives


def reconcile(
    tensors: Mapping[int, Sequence[Offer]], signature: Signature, me: Position
) -> dict[int, Substitute]:
    """From every rank's offer for each of these tensors."""
    found = {index: _substitute(offers, signature, me) for index, offers in tensors.items()}
    return {index: substitute for index, substitute in found.items() if substitute}


def _substitute(offers: Sequence[Offer], signature: Signature, me: Position) -> Substitute | None:
    values = [offer.value for offer in offers if isinstance(offer, Own)]
    dtypes = [offer.dtype for offer in offers if isinstance(offer, Other)]
    own, op = offers[me.rank], signature.op
    if dtypes:  # beside NumPy's values, NumPy's rules hold
        return Substitute(_converted(own.value, dtypes[0])) if isinstance(own, Own) else None
    if signature.collective is Collective.BROADCAST:
        root = offers[signature.root or 0]
        return Substitute(np.int8(0), root) if isinstance(root, Own) else None
    assert isinstance(own, Own)
    if op is None:
        kinds = {type(value) if isinstance(value, str | bytes) else None for value in values}
        if len(kinds) > 1:  # text and numbers do not mix
            return Substitute(np.asarray(type(own.value)())[()])
        return Substitute(np.int8(0), Own(_gathered(values)))
    if op == Adasum or op.ufunc not in _IN_PYTHON:
        number = complex if any(type(value) is complex for value in values) else float
        return Substitute(number(own.value))
    dummy = read_python_value(values[0], integer_rule(op, me.size))[0].array
    return Substitute(dummy, Own(_reduced(values, dummy, signature, me)))


def _converted(value: Any, dtype: np.dtype[Any] | None) -> Any:
    """To `dtype` if NumPy would, and that keeps its value. If not, the ranks go on to disagree."""
    with suppress(TypeError, ValueError, OverflowError), np.errstate(all="ignore"):
        if dtype is not None and (
            not isinstance(value, int | float | complex) or np.result_type(dtype, value) == dtype
        ):
            converted = np.array(value, dtype)
            if converted.item() == value or value != value:
                return converted[()]
    if (natural := np.asarray(value)).dtype.hasobject:
        raise ValueError(f"this {type(value).__name__} does not fit the other ranks' dtype")
    return natural[()]


def _gathered(values: list[Any]) -> Array:
    array = np.array(values)
    is_exact = all(kept == value or value != value for kept, value in zip(array.tolist(), values))
    return array if is_exact else np.array(values, object)


def _reduced(values: list[Any], dummy: Array, signature: Signature, me: Position) -> Any:
    """In the order in which an array of one element would be."""
    op = signature.op
    assert op
    combine = _IN_PYTHON[op.ufunc]
    if integer_rule(op, me.size).dtype is not None:
        values = [int(value) if type(value) is bool else value for value in values]
    if signature.collective is Collective.SCAN:
        return reduce(combine, values[: me.rank + 1])
    if signature.collective is Collective.EXCLUSIVE_SCAN:
        if not me.rank:
            return np.array(identity_of(op, dummy.dtype), dummy.dtype).item()
        return reduce(combine, values[: me.rank])
    hosts = [[values[rank] for rank in host] for host in order_of(0, me.hosts)]
    total = reduce(combine, [reduce(combine, host) for host in hosts])
    return total / me.size if op == Average else total


def _locate(beats: Callable[[Any, Any], Any], a: tuple[Any, Any], b: tuple[Any, Any]) -> Any:
    """As in arrays, a NaN is best, and a tie takes the lower index."""
    a_nan, b_nan = a[0] != a[0], b[0] != b[0]
    if a[0] == b[0] or (a_nan and b_nan):
        return b if b[1] < a[1] else a
    return b if b_nan or beats(b[0], a[0]) else a
