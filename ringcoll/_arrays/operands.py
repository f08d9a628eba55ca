"""Users' arrays, tensors and scalars, seen as NumPy arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from ringcoll._arrays import staging, torch_tensors
from ringcoll._arrays.elements import Array, Element, element_of
from ringcoll._arrays.meaning import Meaning, is_stacked, meaning_of, refuse_mask
from ringcoll._arrays.overlap import overlaps_itself
from ringcoll._arrays.recording import refuse_recording
from ringcoll._arrays.torch_tensors import is_tensor

PYTHON_SCALARS = {bool, int, float, complex, str, bytes}


class Kind(Enum):
    """What a result is given back as. csrc/operands.h has the same numbers."""

    ARRAY, PYTHON_VALUE, NUMPY_SCALAR, TENSOR = range(4)


ARRAY, PYTHON_VALUE, NUMPY_SCALAR, TENSOR = Kind  # quicker to look up


@dataclass(slots=True)
class Operand:
    """`array` is a view of `value`, if `value` has memory to view."""

    value: Any
    array: Array
    element: Element
    kind: Kind = ARRAY
    meaning: Meaning | None = None
    host: Any = None  # the tensor that `array` views in place of a CUDA tensor


def read_input(value: Any) -> Operand:
    if type(value) is np.ndarray:
        return Operand(value, value, element_of(value.dtype))
    if type(value) in PYTHON_SCALARS or isinstance(value, np.generic):
        array = np.asarray(value)
        kind = PYTHON_VALUE if type(value) in PYTHON_SCALARS else NUMPY_SCALAR
        return Operand(value, array, element_of(array.dtype), kind)
    if is_tensor(value):
        return _read_tensor(value, staging.to_host)
    if value is None:
        raise TypeError("None is not an array: only broadcast and scatter take it, off the root")
    meaning = meaning_of(value)
    refuse_mask(array := np.asanyarray(value))
    if array.dtype.kind in "fcSU":
        _refuse_changed(value, array.dtype)
    return Operand(value, np.asarray(array), element_of(array.dtype), ARRAY, meaning)


def _refuse_changed(value: Any, dtype: np.dtype[Any]) -> None:
    """NumPy rounds a list's large ints to fit them with its other numbers, and trims strings."""
    if type(value) is list or (type(value) not in PYTHON_SCALARS and is_stacked(value)):
        if not set(map(type, value)) <= {float, np.ndarray}:
            for member in value:
                _refuse_changed(member, dtype)
    elif _may_change(value) and np.array(value, dtype).item() != value:
        raise ValueError(
            f"an array of {dtype} would change the list's {value!r:.60}: pass each value by "
            "itself in a group, or convert the list with numpy.array"
        )


def _may_change(value: object) -> bool:
    return abs(value) > 2**53 if type(value) is int else ends_in_zero(value)


def ends_in_zero(value: object) -> bool:
    """NumPy's strings drop their trailing zeros."""
    return isinstance(value, str | bytes) and len(value) > 0 and ord(value[-1:]) == 0


def read_output(value: Any) -> Operand:
    if isinstance(value, np.ndarray):
        operand = read_input(value)
    elif not is_tensor(value):
        raise TypeError(f"out must be a NumPy array or a torch tensor, not {type(value).__name__}")
    elif value.is_conj() or value.is_neg():
        raise ValueError("out is a lazily conjugated or negated view, which cannot be written")
    else:
        operand = _read_tensor(value, staging.host_like)
    places = operand.array
    if not places.flags.writeable:
        raise ValueError("out is read-only")
    if operand.host is not None and places.size:
        places = torch_tensors.places_of(value)
    if not places.flags.c_contiguous and overlaps_itself(places):
        raise ValueError("out overlaps itself: several of its elements share one place in memory")
    return operand


def _read_tensor(value: Any, stage: Callable[[Any], Any]) -> Operand:
    refuse_recording(value)
    meaning = meaning_of(value) if hasattr(value, "has_names") else None
    if value.is_cuda:
        torch_tensors.check(value)
        host = stage(value)
        return Operand(value, *torch_tensors.view(host), TENSOR, meaning, host)
    return Operand(value, *torch_tensors.view(value.resolve_conj().resolve_neg()), TENSOR, meaning)


def stand_in(
    shape: tuple[int, ...],
    element: Element,
    dtype: np.dtype[Any],
    kind: Kind,
    meaning: Meaning | None,
) -> Operand:
    """For an input that only another rank has."""
    array: Array = np.ndarray(shape, dtype, bytes(dtype.itemsize), 0, (0,) * len(shape))
    return Operand(None, array, element, kind, meaning)
