"""The Python objects that travel without a pickle: numbers, and exact arrays of them."""

import numpy as np

from ringcoll._front import Array, Collective, Function
from ringcoll.mpi4py._ring import Form, barrier_for, stand_in

_, DECLINED, NUMBER, NUMPY_SCALAR, ARRAY, FORTRAN_ARRAY, PICKLE = map(int, Form)  # quicker
_DTYPES = list(map(np.dtype, "?bhilqBHILQefdgFDG"))
_IS_PLAIN = set(_DTYPES).__contains__

# Each type's form, and NumPy's letter for its kind.
NUMBERS: dict[type, tuple[int, str]] = {
    **{kind: (NUMBER, np.dtype(kind).kind) for kind in (bool, int, float, complex)},
    **{dtype.type: (NUMPY_SCALAR, dtype.kind) for dtype in _DTYPES},
}


def is_plain(array: Array) -> bool:
    return array.ndim > 0 and _IS_PLAIN(array.dtype) and not array.dtype.metadata


def functions_for(name: str, collective: Collective, op: int = 0) -> list[Function]:
    """By form."""
    return [
        barrier_for(name) if form == DECLINED else stand_in(name, collective, form, op)
        for form in Form
    ]
