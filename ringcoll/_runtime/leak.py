"""For memory that MPI or another thread may yet touch, even after the interpreter has shut down."""

import ctypes


def keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
