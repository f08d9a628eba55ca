"""A submitted call's arguments as they are now, whatever the caller does to them later."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ringcoll._arrays.containers import maker_of
from ringcoll._arrays.torch_tensors import is_tensor, wants_grad


def of_arrays(value: Any) -> Any:
    """The same memory, in containers and views of its own."""
    if type(value) is np.ndarray:
        return value.view()
    if isinstance(value, list | tuple | Mapping):
        members = value.values() if isinstance(value, Mapping) else value
        return maker_of(value)(list(map(of_arrays, members)))
    return value.detach() if is_tensor(value) and not wants_grad([value]) else value


def of_option(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        return value.copy()
    if isinstance(value, Iterator):
        return list(value)
    return value.clone() if is_tensor(value) else value


def with_out(result: Any, snapshot: Any, out: Any) -> Any:
    """The result, with the caller's own `out` in place of its snapshot."""
    if result is snapshot:
        return out
    return result and (out, *result[1:])  # None off the root, or a pair with the sizes
