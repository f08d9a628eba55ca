"""Puts a collective into torch's autograd graph. Import it only once torch is in use."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Pass = Callable[[list[Any]], Sequence[Any]]


def differentiable(forward: Pass, backward: Pass, tensors: Sequence[Any]) -> list[Any]:
    """`forward(tensors)`, one result per tensor, with `backward` for the gradients.

    Every rank's backward call must match, so it gets a gradient for each floating-point result,
    used or not, and None for the rest.
    """
    return list(_Collective.apply(forward, backward, *tensors))


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Pass, backward: Pass, *tensors: Any) -> tuple[Any, ...]:
        results = tuple(forward(list(tensors)))
        context.step = backward
        context.carries_grad = [
            torch.is_tensor(x) and (x.is_floating_point() or x.is_complex()) for x in results
        ]
        return results

    @staticmethod
    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        carried = [grad if carries else None for grad, carries in zip(grads, context.carries_grad)]
        return None, None, *context.step(carried)


def on_present(step: Pass) -> Pass:
    """`step` applied to the gradients that are not None."""

    def apply(grads: list[Any]) -> list[Any]:
        results = iter(step([grad for grad in grads if grad is not None]))
        return [None if grad is None else next(results) for grad in grads]

    return apply
