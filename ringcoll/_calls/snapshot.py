"""A submitted call's arguments as they are now, whatever the caller does to them later."""

import sys
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from ringcoll._arrays.containers import deeper, maker_of
from ringcoll._arrays.recording import refuse_recording
from ringcoll._arrays.staging import on_these_streams
from ringcoll._arrays.torch_tensors import in_this_grad_mode, is_tensor, wants_grad


def task_for(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], is_ours: bool
) -> Callable[[], Any]:
    """It takes over `options`. The arguments of the user's own function are left as they are."""
    out = options.get("out")
    if is_ours and options:
        for key, value in options.items():
            options[key] = _of_arrays(value) if key in ("x", "xs", "out") else _of_option(value)
    if is_ours and args:
        first = (_of_arrays(args[0]),)
        args = first if len(args) == 1 else (*first, *map(_of_option, args[1:]))
    task: Callable[[], Any] = partial(function, *args, **options)
    if is_ours and out is not None:
        task = partial(_with_out, task, options["out"], out)
    return on_these_streams(in_this_grad_mode(task)) if "torch" in sys.modules else task


def _of_arrays(value: Any, depth: int = 0) -> Any:
    """The same memory, in containers and views of its own."""
    if type(value) is np.ndarray:
        return value.view()
    if isinstance(value, list | tuple | Mapping | deque | UserList):
        members = value.values() if isinstance(value, Mapping) else value
        make = deque if isinstance(value, deque | UserList) else maker_of(value)
        return make(list(map(_of_arrays, members, repeat(deeper(depth)))))
    refuse_recording(value)  # which the ring's thread would not notice
    return value.detach() if is_tensor(value) and not wants_grad([value]) else value


def _of_option(value: Any) -> Any:
    if isinstance(value, list | np.ndarray):
        return value.copy()
    if isinstance(value, Iterator):
        return list(value)
    return value.clone() if is_tensor(value) else value


def _with_out(task: Callable[[], Any], snapshot: Any, out: Any) -> Any:
    """The result, with the caller's own `out` in place of its snapshot."""
    if (result := task()) is snapshot:
        return out
    return result and (out, *result[1:])  # None off the root, or a pair with the sizes
