"""The ways to make a call: blocking or by handle, with compression, with gradients."""

import itertools
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch

from ringcoll._autograd import Pass, differentiable, on_present
from ringcoll._front import summarize, wants_grad
from ringcoll.horovod.common.process_sets import ProcessSet
from ringcoll.horovod.torch import _requests as requests
from ringcoll.horovod.torch._coordinator import Coordinator
from ringcoll.horovod.torch._requests import ADASUM, AVERAGE, SUM, Request, Tensors
from ringcoll.horovod.torch._session import coordinator_of
from ringcoll.horovod.torch.compression import NoneCompressor

_handles: dict[int, tuple[Future[Any], Callable[[Any], Any] | None]] = {}
_handle_numbers = itertools.count(1)
only = itemgetter(0)


@dataclass(slots=True)
class Operation:
    kind: str
    name: str | None
    process_set: ProcessSet
    build: Callable[[Any, int], Request]  # from the tensors and the set's size

    def run(self, tensors: Any) -> Any:
        coordinator = coordinator_of(self.process_set)
        return coordinator.run(self._request(coordinator, tensors), self.name)

    def submit(self, tensors: Any) -> Future[Any]:
        coordinator = coordinator_of(self.process_set)
        return coordinator.submit(self._request(coordinator, tensors), self.name)

    def start(self, tensors: Any, pick: Callable[[Any], Any] | None = None) -> int:
        """A handle. `pick` turns the request's results into what `synchronize` returns."""
        handle = next(_handle_numbers)
        _handles[handle] = self.submit(tensors), pick
        return handle

    def track(
        self, tensors: Sequence[torch.Tensor], backward: Pass, compression: Any = NoneCompressor
    ) -> Tensors:
        """`run`, as a part of the autograd graph."""
        if compression is not NoneCompressor and tensors:
            compressed, contexts = zip(*map(compression.compress, tensors))
            return list(map(compression.decompress, self.track(compressed, backward), contexts))
        if wants_grad(tensors):
            return differentiable(self.run, on_present(backward), tensors)
        results: Tensors = self.run(tensors)
        return results

    def _request(self, coordinator: Coordinator, tensors: Any) -> Request:
        try:
            return self.build(tensors, coordinator.size)
        except Exception as error:
            # The other ranks would otherwise wait for this call.
            coordinator.submit(Request(self.kind, [], error=summarize(error)), self.name)
            raise


def reducing(
    kind: str,
    name: str | None,
    op: int,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
    in_place: bool = False,
) -> Operation:
    def build(tensors: Tensors, ranks: int) -> Request:
        return requests.reduction(kind, tensors, in_place, op, prescale, postscale, ranks)

    return Operation(kind, name, process_set, build)


def gathering(name: str | None, process_set: ProcessSet, is_pickle: bool = False) -> Operation:
    def build(tensors: Tensors, ranks: int) -> Request:
        request = requests.moving("allgather", tensors)
        request.is_pickle = is_pickle
        return request

    return Operation("allgather", name, process_set, build)


def broadcasting(
    root: int, name: str | None, process_set: ProcessSet, in_place: bool, is_pickle: bool = False
) -> Operation:
    """`root` is a rank among all of Horovod's, not within the set."""

    def build(tensors: Tensors, ranks: int) -> Request:
        members = process_set.ranks or []
        if root not in members:
            raise ValueError(f"root_rank {root!r} is not one of the ranks {members}")
        request = requests.moving("broadcast", tensors, in_place)
        request.argument, request.is_pickle = members.index(root), is_pickle
        return request

    return Operation("broadcast", name, process_set, build)


def exchanging(splits: Any, name: str | None, process_set: ProcessSet) -> Operation:
    return Operation(
        "alltoall", name, process_set, lambda x, ranks: requests.exchange(x, splits, ranks)
    )


def chosen_op(op: int | None, average: bool | None) -> int:
    if average is None:
        return AVERAGE if op is None else op
    if op is not None:
        raise ValueError("pass op, or the older average, but not both")
    warnings.warn("average is deprecated: use op", DeprecationWarning, stacklevel=3)
    return AVERAGE if average else SUM


def check_differentiable(op: int) -> None:
    if op not in (AVERAGE, SUM, ADASUM):
        raise NotImplementedError("Min, Max and Product have no gradient here")


def poll(handle: int) -> bool:
    """Whether `synchronize(handle)` would return at once."""
    if handle not in _handles:
        raise ValueError(f"handle {handle} was never made, or has been synchronized")
    return _handles[handle][0].done()


def synchronize(handle: int) -> Any:
    """Wait for a call and return its result. None for a handle that is not outstanding."""
    if handle not in _handles:
        return None
    future, pick = _handles.pop(handle)
    return pick(future.result()) if pick else future.result()
