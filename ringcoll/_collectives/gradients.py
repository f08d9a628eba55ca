"""Collectives on tensors that require grad. Imported only when there is one.

The gradient is that of the sum of all ranks' losses, so every rank must call backward.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ringcoll._autograd import differentiable, on_present
from ringcoll._collectives.arguments import Arguments, is_grouped
from ringcoll._collectives.containers import refill_sequence
from ringcoll._collectives.tensors import is_tensor
from ringcoll._ops import Average, Sum, resolve_op


def is_differentiable(arguments: Arguments) -> bool:
    kind = arguments.collective.removeprefix("grouped_")
    if arguments.out is not None or kind not in ("allreduce", "reduce_scatter", "all_gather"):
        return False
    try:
        return kind == "all_gather" or resolve_op(arguments.op) in (Sum, Average)
    except (TypeError, ValueError):
        return False


def track(call: Callable[..., Any], arguments: Arguments, ranks: int) -> Any:
    """Make the call through `call`, as a part of the autograd graph."""
    grouped = is_grouped(arguments.collective)
    inputs = list(arguments.x) if grouped else [arguments.x]
    shapes = [x.shape for x in inputs if is_tensor(x) and (x.is_floating_point() or x.is_complex())]
    _, _, collective, op, axis, _, _, wide, name, _ = arguments
    name = "backward" if name is None else f"{name}, backward"

    def forward(xs: list[Any]) -> list[Any]:
        xs = [x.detach() if is_tensor(x) else x for x in xs]
        results = call(xs if grouped else xs[0], *arguments[1:])
        return list(results) if grouped else [results]

    def gather(xs: list[Any], axis: int) -> Any:
        return call(xs, None, "grouped_all_gather", None, axis, None, None, None, name, None)

    def scatter(xs: list[Any], sizes: list[int] | None) -> Any:
        return call(xs, None, "grouped_reduce_scatter", Sum, axis, sizes, None, True, name, None)

    def backward(grads: list[Any]) -> Any:
        if collective.endswith("allreduce"):
            return call(grads, None, "grouped_allreduce", op, None, None, None, wide, name, None)
        if collective.endswith("reduce_scatter"):
            return gather([g / ranks for g in grads] if resolve_op(op) == Average else grads, axis)
        (lengths,) = gather([np.array([[(shape or (1,))[axis] for shape in shapes]])], 0)
        if (lengths == lengths[0]).all():
            parts = scatter(grads, None)
        else:
            parts = [scatter([grad], sizes)[0] for grad, sizes in zip(grads, lengths.T.tolist())]
        return [part.reshape(shape) for part, shape in zip(parts, shapes)]

    results = differentiable(forward, on_present(backward), inputs)
    return refill_sequence(arguments.x, results) if grouped else results[0]
