"""Reduction operators."""

from dataclasses import dataclass
from typing import Any, NewType

import numpy as np

from ringcoll._arrays.elements import Element


@dataclass(frozen=True)
class Op:
    name: str
    ufunc: np.ufunc

    def __repr__(self) -> str:
        return self.name


AverageOp = NewType("AverageOp", Op)  # to a type checker, it turns an int into a float

Sum = Op("Sum", np.add)
Average = AverageOp(Op("Average", np.add))
Min = Op("Min", np.minimum)
Max = Op("Max", np.maximum)
Product = Op("Product", np.multiply)
Adasum = Op("Adasum", np.add)
# On records of a value and an index. The ufunc tells whether one value beats another.
MaxLoc = Op("MaxLoc", np.greater)
MinLoc = Op("MinLoc", np.less)


def check_op(op: Op, element: Element) -> None:
    """Raise TypeError unless `op` maps two values of `element` to a third."""
    if op in (MaxLoc, MinLoc):
        kinds = [element.storage[name].kind for name in element.storage.names or ()]
        if len(kinds) != 2 or kinds[0] not in "biuf" or kinds[1] not in "iuf":
            raise TypeError(
                f"{op} needs records of a real value and an index, such as "
                f'np.array((1.5, 7), dtype="f8,i8"), not {element.name}'
            )
        return
    if not element.is_number:
        what = "string dtype" if element.storage.kind in "SU" else "dtype"
        raise TypeError(
            f"{what} {element.name} cannot be reduced: use an integer, float, complex or bool type"
        )
    if op in (Average, Adasum) and not element.is_inexact:
        raise TypeError(f"{op} needs floating-point input, not {element.name}: convert it first")
    if op.ufunc in (np.minimum, np.maximum, np.fmin, np.fmax) and element.storage.kind == "c":
        raise TypeError(f"{op} is not defined for {element.name}: complex numbers have no order")
    working = np.dtype(np.float32) if element.is_half else element.storage
    try:
        result = op.ufunc.resolve_dtypes((working, working, None))[2]
    except TypeError:
        raise TypeError(f"op {op} is not defined for {element.name}") from None
    if result not in (working, np.bool_):
        raise TypeError(f"op {op} turns {element.name} into {result}: convert the input first")


def identity_of(op: Op, dtype: np.dtype[Any]) -> Any:
    """The value that `op` leaves any other unchanged by."""
    if dtype.names:
        value, index = (dtype[name] for name in dtype.names)
        return identity_of(Max if op == MaxLoc else Min, value), identity_of(Min, index)
    least = op.ufunc in (np.maximum, np.fmax)
    if least or op.ufunc in (np.minimum, np.fmin):
        if dtype.kind in "iu":
            return np.iinfo(dtype).min if least else np.iinfo(dtype).max
        return not least if dtype.kind == "b" else -np.inf if least else np.inf
    identity = 1 if op.ufunc is np.lcm else op.ufunc.identity
    if identity is None:
        raise ValueError(f"op {op} has no identity, which an exclusive scan needs for rank 0")
    return np.asarray(identity).astype(dtype)
