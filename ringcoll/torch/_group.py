"""A torch ProcessGroup on a ring."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import ringcoll as rc
from ringcoll._collectives.tensors import read_input
from ringcoll._elements import Array
from ringcoll.torch import _collectives as collectives
from ringcoll.torch._collectives import Reduction, Tensors
from ringcoll.torch._work import CollectiveWork, MessageWork

NAME = "ringcoll"


def _plain(value: Any) -> Any:
    """torch's collectives ignore autograd. `.data` also leaves the version counter alone."""
    if type(value) is list:
        return [_plain(each) for each in value]
    return value.data if getattr(value, "requires_grad", False) else value


def _contents(tensor: torch.Tensor) -> str:
    return f"{tensor.numel()} elements of {tensor.dtype}"


class Group(dist.ProcessGroup):
    """torch calls these methods by name, from Python and from C++."""

    supports_coalescing = supports_splitting = False

    def __init__(self, ring: rc.Ring) -> None:
        super().__init__(rc.rank(ring), rc.size(ring))
        self.ring = ring
        self._name = self._description = ""

    def _run(self, opts: Any, outputs: Any, collective: Callable[..., None], *args: Any) -> Any:
        if getattr(opts, "asyncOp", True):
            return CollectiveWork(
                outputs, rc.submit(collective, *map(_plain, args), comm=self.ring)
            )
        collective(*map(_plain, args), comm=self.ring)
        return CollectiveWork(outputs)

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Any:
        return self._run(opts, tensors, collectives.allreduce, tensors, Reduction.of(opts))

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        reduction = Reduction.of(opts)
        return self._run(opts, tensors, collectives.reduce, tensors, reduction, opts.rootRank)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Any:
        return self._run(
            opts, tensors, collectives.broadcast, tensors, opts.rootRank if opts else 0
        )

    def allgather(self, lists: list[Tensors], tensors: Tensors, opts: Any = None) -> Any:
        outputs = [out for outs in lists for out in outs]
        return self._run(opts, outputs, collectives.all_gather, lists, tensors)

    def allgather_coalesced(
        self, by_rank: list[Tensors], tensors: Tensors, opts: Any = None
    ) -> Any:
        return self.allgather(list(map(list, zip(*by_rank))), tensors, opts)

    def all_gather_single(self, out: torch.Tensor, x: torch.Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([out], [x], opts)

    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Any:
        return self._run(opts, outs, collectives.all_gather_single, outs, xs)

    def reduce_scatter(self, outs: Tensors, lists: list[Tensors], opts: Any = None) -> Any:
        return self._run(opts, outs, collectives.reduce_scatter, outs, lists, Reduction.of(opts))

    def reduce_scatter_single(self, out: torch.Tensor, x: torch.Tensor, opts: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    def reduce_scatter_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Any:
        reduction = Reduction.of(opts)
        return self._run(opts, outs, collectives.reduce_scatter_single, outs, xs, reduction)

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Any:
        return self._run(opts, outs, collectives.all_to_all, outs, xs)

    def all_to_all_single(
        self,
        out: torch.Tensor,
        x: torch.Tensor,
        out_rows: list[int],
        x_rows: list[int],
        opts: Any = None,
    ) -> Any:
        rows = list(out_rows or ()), list(x_rows or ())
        return self._run(opts, [out], collectives.all_to_all_single, out, x, *rows)

    def gather(self, lists: list[Tensors], tensors: Tensors, opts: Any) -> Any:
        outs = lists[0] if lists else []
        return self._run(opts, outs, collectives.gather, outs, tensors[0], opts.rootRank)

    def gather_single(self, out: torch.Tensor, x: torch.Tensor, opts: Any) -> Any:
        return self._run(opts, [out], collectives.gather_single, out, x, opts.rootRank)

    def scatter(self, outs: Tensors, lists: list[Tensors], opts: Any) -> Any:
        xs = lists[0] if lists else []
        return self._run(opts, outs, collectives.scatter, outs[0], xs, opts.rootRank)

    def barrier(self, opts: Any = None) -> Any:
        return self._run(opts, [], rc.barrier)

    def send(self, tensors: Tensors, target: int, tag: int = 0) -> Any:
        (x,) = tensors
        data = x.detach().resolve_conj().flatten().contiguous().view(torch.uint8)
        post = self.ring._engine.post
        return MessageWork(post.send(read_input(data).array, _contents(x), target, tag))

    def recv(self, tensors: Tensors, source: int | None, tag: int = 0) -> Any:
        (x,) = tensors

        def store(data: Array) -> None:
            if x.numel():
                x.data.copy_(torch.from_numpy(data).view(x.dtype).view(x.shape))

        return MessageWork(self.ring._engine.post.receive(_contents(x), source, tag, store))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        return self.recv(tensors, None, tag)

    def set_timeout(self, timeout: timedelta) -> None:
        self.ring._engine.set_timeout(timeout.total_seconds())

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks what the backend supports. This group is its own backend."""
        return self

    def shutdown(self) -> None:
        self.ring.close()

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    abort = shutdown
    allreduce_coalesced = allreduce
    # Earlier releases' names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
