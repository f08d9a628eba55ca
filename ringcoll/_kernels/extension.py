"""The C extension, if it was built, and its names for types and ops (see csrc/loops.h)."""

import importlib
from typing import TYPE_CHECKING

from ringcoll._ops import Average, Max, Min, Product, Sum

__all__ = ["COPY", "OP_CODES", "TYPE_CODES", "native"]

if TYPE_CHECKING:
    from ringcoll import _native as native
else:
    try:
        native = importlib.import_module("ringcoll._native")
    except ImportError:
        native = None

_TYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64"),
)
TYPE_CODES = {name: code for code, name in enumerate(_TYPES)}
TYPE_CODES |= {"complex64": TYPE_CODES["float32"], "complex128": TYPE_CODES["float64"]}
COPY = -1
OP_CODES = {op: code for code, op in enumerate((Sum, Average, Min, Max, Product))}
