"""DistributedOptimizer."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from ringcoll.horovod.common.process_sets import ProcessSet, global_process_set
from ringcoll.horovod.torch._gradients import Gradients, Parameters
from ringcoll.horovod.torch.compression import Compression
from ringcoll.horovod.torch.mpi_ops import Adasum, Average, grouped_allreduce


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Any = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[Parameters] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """An optimizer of the same class and state, which reduces gradients across ranks.

    With `op=Adasum` it combines the ranks' updates instead.
    """
    if gradient_predivide_factor != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    if backward_passes_per_step < 1:
        raise ValueError("backward_passes_per_step must be at least 1")
    if num_groups:
        warnings.warn("num_groups is deprecated: use groups", DeprecationWarning, stacklevel=2)
    groups = num_groups if groups is None else groups
    if not (isinstance(groups, list) or (isinstance(groups, int) and groups >= 0)):
        raise ValueError("groups must be a number of groups, or a list of lists of parameters")
    gradients = Gradients(
        _names(named_parameters, _parameters(optimizer)),
        compression,
        backward_passes_per_step,
        op,
        gradient_predivide_factor,
        sparse_as_dense,
        process_set,
    )
    mixin = _CombinesUpdates if op == Adasum else _ReducesGradients
    wrapped: Any = object.__new__(_subclass(mixin, optimizer.__class__))
    # A scheduler may have put its own `step`, bound to the plain optimizer, on the instance.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    wrapped._gradients = gradients
    if op != Adasum:
        gradients.adopt(_parameters(optimizer), groups)
    return wrapped


def _parameters(optimizer: Any) -> Parameters:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(named_parameters: Any, parameters: Parameters) -> dict[torch.Tensor, str]:
    pairs = list(named_parameters or ())
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError("named_parameters must be (name, parameter) pairs")
    if repeated := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(f"named_parameters repeats these names: {', '.join(repeated)}")
    names = {parameter: name for name, parameter in pairs}
    if pairs and (unnamed := sum(parameter not in names for parameter in parameters)):
        raise ValueError(f"named_parameters leaves out {unnamed} of the optimizer's parameters")
    return names


@cache
def _subclass(mixin: Any, base: Any) -> type:
    mixin.step.hooked = True  # or torch would wrap it, and run the step hooks twice
    return type(base.__name__, (mixin, base), {})


class _Distributed(torch.optim.Optimizer):
    _gradients: Gradients

    @property
    def backward_passes_per_step(self) -> int:
        return self._gradients.passes

    @property
    def process_set(self) -> ProcessSet:
        return self._gradients.process_set

    def set_backward_passes_per_step(self, passes: int) -> None:
        self._gradients.passes = passes


class _ReducesGradients(_Distributed):
    _synchronized = _skipping = False

    def synchronize(self) -> None:
        """Finish reducing the gradients, so that they can be clipped or read."""
        self._gradients.adopt(_parameters(self))
        self._gradients.finish()
        self._synchronized = True

    @contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """Inside this, `step` takes the gradients as they are."""
        self._skipping = True
        try:
            yield
        finally:
            self._skipping = False

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        def evaluate() -> Any:
            loss = closure and closure()
            self.synchronize()
            return loss

        if not self._skipping and closure is None:
            if self._synchronized and not self._gradients.in_flight:
                warnings.warn(
                    "step() after synchronize() reduces the gradients again: "
                    "call it inside `with optimizer.skip_synchronize():`",
                    stacklevel=2,
                )
            self.synchronize()
        try:
            return super().step(evaluate if closure and not self._skipping else closure, **options)
        finally:
            self._synchronized = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._gradients.in_flight:
            raise AssertionError(
                "zero_grad() between backward() and step() would race with the reduction: "
                "call synchronize() first"
            )
        super().zero_grad(*args, **kwargs)


class _CombinesUpdates(_Distributed):
    def synchronize(self) -> None:
        """Adasum combines updates, so there is nothing to wait for before `step`."""

    def skip_synchronize(self) -> None:
        raise AssertionError("with Adasum, step() is what synchronizes, so it cannot be skipped")

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if not self.process_set.included():
            return super().step(closure, **options)
        weights = [p.detach() for p in _parameters(self) if p.requires_grad]
        starts = [weight.clone() for weight in weights]
        loss = super().step(closure, **options)
        updates = grouped_allreduce(
            [weight.sub_(start) for weight, start in zip(weights, starts)],
            name="updates",
            compression=self._gradients.compression,
            op=Adasum,
            process_set=self.process_set,
        )
        for weight, start, update in zip(weights, starts, updates):
            torch.add(start, update, out=weight)
        return loss
