"""The ways to spell an op."""

import numpy as np

from ringcoll._ops import Adasum, Average, Max, MaxLoc, Min, MinLoc, Op, Product, Sum
from ringcoll._transport.mpi.library import name_of_op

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
