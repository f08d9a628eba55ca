"""A submitted call's arguments as they are now, whatever the caller does to them later."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ringcoll._collectives.containers import refill_sequence
from ringcoll._collectives.tensors import is_tensor, wants_grad


def of_arrays(value: Any) -> Any:
    """The same memory, in containers and views of its own."""
    if isinstance(value, np.ndarray):
        return value.view() if type(value) is np.ndarray else value
    if isinstance(value, list | tuple):
        return refill_sequence(value, list(map(of_arrays, value)))
    if isinstance(value, Mapping):
        kept = copy.copy(value) if isinstance(value, dict) else {}
        for key, member in value.items():
            kept[key] = of_arrays(member)
        return kept
    if is_tensor(value) and not wants_grad([value]):
        return value.detach()
    return value


def of_option(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        return value.copy()
    if isinstance(value, Iterator):
        return list(value)
    return value.clone() if is_tensor(value) else value
