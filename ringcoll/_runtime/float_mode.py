"""A thread's floating-point mode must not change a result. csrc/float_mode.h is the twin."""

import ctypes
import sys
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_libm = ctypes.PyDLL(None)
# FE_DFL_ENV, which is a macro in C.
_DEFAULT = _libm._FE_DFL_ENV if sys.platform == "darwin" else ctypes.c_void_p(-1)
_Mode = ctypes.c_uint64 * 16  # room for any system's fenv_t


def in_default_float_mode(function: Callable[..., Result], *args: object) -> Result:
    """With subnormals kept, and rounding to nearest."""
    _libm.fegetenv(previous := _Mode())
    try:
        _libm.fesetenv(_DEFAULT)
        return function(*args)
    finally:
        _libm.fesetenv(previous)
