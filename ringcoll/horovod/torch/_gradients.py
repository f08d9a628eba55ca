"""Reduces an optimizer's gradients in buckets, each as soon as the backward pass has filled it."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ringcoll.horovod.common.process_sets import ProcessSet
from ringcoll.horovod.torch._calls import reducing, synchronize
from ringcoll.horovod.torch._session import coordinator_of
from ringcoll.horovod.torch.mpi_ops import sparse_allreduce_async

Parameters = list[torch.Tensor]

# Two buckets are enough to overlap, and each that goes to the background thread costs a step about
# 2 ms when no core is free for it.
_BUCKETS, _LEAST_BUCKET_BYTES, _MOST_BUCKET_BYTES = 2, 1 << 20, 32 << 20

# A parameter reports to the newest optimizer that has it, so an abandoned one falls silent.
_hooks = WeakIdKeyDictionary()
_name_uses: Counter[tuple[object, str]] = Counter()


@dataclass
class _Bucket:
    name: str
    parameters: Parameters
    filled: int = 0
    waits: list[Callable[[], None]] | None = None  # set once it has been started


@dataclass(eq=False)
class Gradients:
    names: dict[torch.Tensor, str]
    compression: Any
    passes: int
    op: int
    predivide: float
    sparse_as_dense: bool
    process_set: ProcessSet
    _buckets: list[_Bucket] = field(default_factory=list)
    _known: set[int] = field(default_factory=set)
    _passes_seen: Counter[int] = field(default_factory=Counter)
    _sparse_dims: dict[int, int] = field(default_factory=dict)

    @property
    def in_flight(self) -> bool:
        return any(bucket.filled for bucket in self._buckets)

    def adopt(self, parameters: Iterable[torch.Tensor], groups: Any = None) -> None:
        """Put into buckets the trainable parameters that are not yet in one."""
        new = [p for p in parameters if p.requires_grad and id(p) not in self._known]
        if not new or not self.process_set.included():
            return
        labels = {p: self.names.get(p, f"#{len(self._known) + n}") for n, p in enumerate(new)}
        self._known.update(map(id, new))
        for members in _split(new[::-1], groups):  # roughly the order of the backward pass
            name = labels[members[0]] + (f"..{labels[members[-1]]}" if members[1:] else "")
            # Several optimizers may have parameters of the same names in flight.
            uses = (coordinator_of(self.process_set), name)
            _name_uses[uses] += 1
            bucket = _Bucket(name + "'" * (_name_uses[uses] - 1), members)
            self._buckets.append(bucket)
            for parameter in members:
                if parameter in _hooks:
                    _hooks[parameter].remove()
                hook = partial(_report, weakref.ref(self), len(self._buckets) - 1)
                _hooks[parameter] = parameter.register_post_accumulate_grad_hook(hook)

    def arrived(self, index: int, parameter: torch.Tensor) -> None:
        passes = self._passes_seen[id(parameter)] = self._passes_seen[id(parameter)] + 1
        if passes > self.passes:
            raise AssertionError(
                "gradients were computed more than backward_passes_per_step times before step(): "
                "raise backward_passes_per_step to accumulate them"
            )
        bucket = self._buckets[index]
        bucket.filled += passes == self.passes
        # The last bucket has nothing to overlap with, and is quicker in the caller's thread.
        if bucket.filled == len(bucket.parameters) and bucket is not self._buckets[-1]:
            bucket.waits = self._start(bucket, blocking=False)

    def finish(self) -> None:
        """Reduce what the backward pass has not. An unused parameter counts as zero."""
        try:
            for bucket in self._buckets[:-1]:
                if bucket.waits is None:
                    bucket.waits = self._start(bucket, blocking=False)
            for bucket in self._buckets:
                for wait in self._start(bucket, True) if bucket.waits is None else bucket.waits:
                    wait()
        finally:
            self._passes_seen.clear()
            for bucket in self._buckets:
                bucket.filled, bucket.waits = 0, None

    def _start(self, bucket: _Bucket, blocking: bool) -> list[Callable[[], None]]:
        waits: list[Callable[[], None]] = []
        grads = []
        for index, parameter in enumerate(bucket.parameters):
            if not parameter.requires_grad:
                continue
            if (grad := self._gradient(parameter)).is_sparse:
                name = f"{bucket.name}[{index}]"
                result = sparse_allreduce_async(grad, name, self.op, self.process_set)
                waits.append(partial(_store_sparse, parameter, result))
            else:
                grads.append(grad)
        compressed = list(map(self.compression.compress, grads))
        factors = 1 / self.predivide, self.predivide
        call = reducing("allreduce", bucket.name, self.op, *factors, self.process_set, True)
        tensors = [tensor for tensor, _ in compressed]
        reduced = (
            partial(call.run, tensors) if blocking else partial(synchronize, call.start(tensors))
        )

        def store() -> None:
            for grad, result, (_, context) in zip(grads, reduced(), compressed):
                if (result := self.compression.decompress(result, context)) is not grad:
                    grad.detach().copy_(result)

        return [store, *waits]

    def _gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        grad = parameter.grad
        if grad is None:
            grad = torch.zeros_like(parameter)
            sparse_dim = self._sparse_dims.get(id(parameter))
            grad = parameter.grad = grad.to_sparse(sparse_dim) if sparse_dim else grad
        elif grad.is_sparse and self.sparse_as_dense:
            grad = parameter.grad = grad.to_dense()
        elif grad.is_sparse:
            self._sparse_dims[id(parameter)] = grad.sparse_dim()
        return grad


def _report(owner: "weakref.ref[Gradients]", index: int, parameter: torch.Tensor) -> None:
    if gradients := owner():
        gradients.arrived(index, parameter)


def _store_sparse(parameter: torch.Tensor, result: Callable[[], torch.Tensor]) -> None:
    parameter.grad = result()


def _split(parameters: Parameters, groups: int | list[Parameters] | None) -> list[Parameters]:
    if isinstance(groups, int) and groups:
        length = -(-len(parameters) // groups)
        return [parameters[at : at + length] for at in range(0, len(parameters), length)]
    loose = dict.fromkeys(parameters)
    buckets = [[p for p in group if loose.pop(p, False) is None] for group in groups or ()]
    sizes = [p.numel() * p.element_size() for p in loose]
    room = capacity = min(max(sum(sizes) // _BUCKETS, _LEAST_BUCKET_BYTES), _MOST_BUCKET_BYTES)
    buckets.append([])
    for parameter, size in zip(loose, sizes):
        if room <= 0:
            buckets.append([])
            room = capacity
        buckets[-1].append(parameter)
        room -= size
    return list(filter(None, buckets))
