"""Reduction operators, and the ways to spell them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ringcoll._arrays.elements import Element
from ringcoll._runtime.mpi import name_of_op


@dataclass(frozen=True)
class Op:
    name: str
    ufunc: np.ufunc

    def __repr__(self) -> str:
        return self.name


Sum = Op("Sum", np.add)
Average = Op("Average", np.add)
Min = Op("Min", np.minimum)
Max = Op("Max", np.maximum)
Product = Op("Product", np.multiply)
Adasum = Op("Adasum", np.add)
# On records of a value and an index. The ufunc tells whether one value beats another.
MaxLoc = Op("MaxLoc", np.greater)
MinLoc = Op("MinLoc", np.less)

_BY_NAME = {op.name.lower(): op for op in (Sum, Average, Min, Max, Product, Adasum)}
_BY_NAME |= {"mean": Average, "avg": Average, "prod": Product, "maxloc": MaxLoc, "minloc": MinLoc}
_BY_UFUNC = {op.ufunc: op for op in (Sum, Min, Max, Product)}
_MPI_UFUNCS: dict[str, np.ufunc] = {
    "SUM": np.add,
    "PROD": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "LAND": np.logical_and,
    "LOR": np.logical_or,
    "LXOR": np.logical_xor,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}
_LOCATING = {"MAXLOC": MaxLoc, "MINLOC": MinLoc}
_ASSOCIATIVE = {
    *_MPI_UFUNCS.values(),
    *(np.fmin, np.fmax, np.logaddexp, np.logaddexp2, np.hypot, np.gcd, np.lcm),
}


def resolve_op(op: object) -> Op:
    if isinstance(op, Op):
        return op
    if isinstance(op, str):
        if op.lower() not in _BY_NAME:
            raise ValueError(f"unknown op {op!r}: use one of {', '.join(_BY_NAME)}")
        return _BY_NAME[op.lower()]
    if isinstance(op, np.ufunc):
        return _from_ufunc(op)
    if (name := name_of_op(op, [*_MPI_UFUNCS, *_LOCATING])) is not None:
        if not name:
            raise ValueError(f"op must be one of MPI's {', '.join([*_MPI_UFUNCS, *_LOCATING])}")
        return _LOCATING.get(name) or _from_ufunc(_MPI_UFUNCS[name])
    raise TypeError(
        f"op must be a ringcoll op, its name, an MPI op or a binary NumPy ufunc, not {op!r}"
    )


def _from_ufunc(ufunc: np.ufunc) -> Op:
    name = ufunc.__name__
    if (ufunc.nin, ufunc.nout, ufunc.signature) != (2, 1, None):
        raise ValueError(f"op {name} is not an element-wise binary ufunc")
    # Ufuncs from other libraries are taken on trust.
    if getattr(np, name, None) is ufunc and ufunc not in _ASSOCIATIVE:
        raise ValueError(f"op {name} is not associative, so it cannot reduce across ranks")
    return _BY_UFUNC.get(ufunc) or Op(name, ufunc)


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
