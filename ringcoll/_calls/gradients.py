"""Collectives on tensors that require grad. Imported only when there is one.

The gradient is that of the sum of all ranks' losses, so every rank must call backward.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._arrays.containers import flatten
from ringcoll._arrays.torch_tensors import is_tensor
from ringcoll._autograd import differentiable, on_present
from ringcoll._calls.describe import Arguments
from ringcoll._calls.functions import (
    GROUPED_ALL_GATHER,
    GROUPED_ALLREDUCE,
    GROUPED_REDUCE_SCATTER,
    Function,
)
from ringcoll._calls.op_names import resolve_op
from ringcoll._calls.run import Outcome, Runner
from ringcoll._ops import Average, Sum

_DIFFERENTIABLE = (Collective.ALLREDUCE, Collective.REDUCE_SCATTER, Collective.ALL_GATHER)
_NO_GRADIENT = (
    "the tensor requires grad, and only allreduce, reduce_scatter and all_gather have "
    "gradients, with Sum or Average and no out=: pass tensor.detach(), or use no_grad()"
)


class _InStep(Exception):
    """Carries an error that has left the ranks in step out of autograd."""


@dataclass
class Differentiator:
    """The forward pass runs inside a call. The backward pass makes its own, with `call`."""

    runner: Runner
    call: Callable[..., Any]
    ranks: int

    def track(self, arguments: Arguments) -> Outcome:
        function, x, out, name, options = arguments
        is_linear = resolve_op(options.get("op", Sum)) in (Sum, Average)
        if out is not None or function.collective not in _DIFFERENTIABLE or not is_linear:
            return self.runner.refuse(arguments, TypeError(_NO_GRADIENT))
        inputs, structure = flatten(x, "xs") if function.grouped else ([x], None)
        extras: list[Any] = []

        def forward(xs: list[Any]) -> list[Any]:
            xs = [x.detach() if is_tensor(x) else x for x in xs]
            group = structure.rebuild(xs) if structure else xs[0]
            result, error = self.runner.run(arguments._replace(x=group))
            if error is not None:
                raise _InStep(error)
            if options.get("return_sizes"):
                result, *extras[:] = result
            return flatten(result, "xs")[0] if structure else [result]

        backward = self._backward(function, inputs, name, options)
        try:
            results = differentiable(forward, on_present(backward), inputs)
        except _InStep as carrier:
            return Outcome(error=carrier.args[0])
        result = structure.rebuild(results) if structure else results[0]
        return Outcome((result, *extras) if extras else result)

    def _backward(
        self, function: Function, inputs: list[Any], name: Any, options: dict[str, Any]
    ) -> Callable[[list[Any]], Any]:
        shapes = [
            x.shape for x in inputs if is_tensor(x) and (x.is_floating_point() or x.is_complex())
        ]
        name = "backward" if name is None else f"{name}, backward"
        axis = options.get("axis", 0)

        def gather(xs: list[Any], axis: int) -> Any:
            return self.call(GROUPED_ALL_GATHER, xs, None, name, axis=axis)

        def scatter(xs: list[Any], sizes: list[int] | None) -> Any:
            summing = {"op": Sum, "wide": True}
            return self.call(
                GROUPED_REDUCE_SCATTER, xs, None, name, axis=axis, sizes=sizes, **summing
            )

        def backward(grads: list[Any]) -> Any:
            if function.collective is Collective.ALLREDUCE:
                return self.call(GROUPED_ALLREDUCE, grads, None, name, **options)
            if function.collective is Collective.REDUCE_SCATTER:
                is_mean = resolve_op(options["op"]) == Average
                return gather([grad / self.ranks for grad in grads] if is_mean else grads, axis)
            (lengths,) = gather([np.array([[(shape or (1,))[axis] for shape in shapes]])], 0)
            if (lengths == lengths[0]).all():
                parts = scatter(grads, None)
            else:
                parts = [scatter([g], sizes)[0] for g, sizes in zip(grads, lengths.T.tolist())]
            return [part.reshape(shape) for part, shape in zip(parts, shapes)]

        return backward
