"""Which loop reduces an element type with an op. The codes are those of csrc/loops.h."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ringcoll._arrays.elements import Element
from ringcoll._ops import Adasum, Average, Max, Min, Op, Product, Sum

_TYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
TYPE_CODES = {name: code for code, name in enumerate(_TYPES)}
TYPE_CODES |= {"complex64": TYPE_CODES["float32"], "complex128": TYPE_CODES["float64"]}
COPY = -1
_ARITHMETIC = (Sum, Average, Min, Max, Product)
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor)  # on bools, the same as the bitwise ones


class Kernel(NamedTuple):
    type_code: int
    itemsize: int
    room: int  # for an element in the fused buffer; a power of two
    in_c: bool
    element: Element


@lru_cache(maxsize=256)
def op_code(op: Op | None) -> int:
    if op in _ARITHMETIC:
        return _ARITHMETIC.index(op)
    for ufuncs in (_BITWISE, _LOGICAL):
        if op and op.ufunc in ufuncs:
            return len(_ARITHMETIC) + ufuncs.index(op.ufunc)
    return COPY


@lru_cache(maxsize=256)
def kernel_for(element: Element, op: Op | None, wide: bool) -> Kernel:
    """With no op, elements are only moved. Adasum too moves them first."""
    itemsize = element.storage.itemsize
    if op is None or op == Adasum:
        return Kernel(0, itemsize, itemsize, True, element)
    # Min and Max never round.
    widens = wide and element.is_half and op not in (Min, Max)
    in_c = op_code(op) != COPY and element.name in TYPE_CODES
    in_c &= op.ufunc not in _LOGICAL or element.name == "bool"
    # Compilers fuse a complex product's multiply and add even when told not to.
    in_c &= not (op == Product and element.storage.kind == "c")
    room = 4 if widens else 1 << (itemsize - 1).bit_length()
    return Kernel(TYPE_CODES.get(element.name, 0), itemsize, room, in_c, element)
