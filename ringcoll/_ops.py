"""Reduction operators, and the ways to spell them."""

import sys
from dataclasses import dataclass

import numpy as np

from ringcoll._elements import Element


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

_BY_NAME = {op.name.lower(): op for op in (Sum, Average, Min, Max, Product, Adasum)}
_BY_NAME |= {"mean": Average, "avg": Average, "prod": Product}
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
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and isinstance(op, mpi.Op):
        for name, ufunc in _MPI_UFUNCS.items():
            if op == getattr(mpi, name):
                return _from_ufunc(ufunc)
        raise ValueError(f"op must be one of MPI's {', '.join(_MPI_UFUNCS)}")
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
