"""A torch ProcessGroup on a ring."""

import operator
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import increment_version

import ringcoll as rc
from ringcoll._front import (
    Array,
    check_writable,
    core_of,
    flat,
    follow,
    mark_in_step,
    messages_of,
    on_these_streams,
    ring_of_members,
    to_host,
    view,
    write,
)
from ringcoll._torch_private import begin_event, groups, is_profiling, uncompiled
from ringcoll.torch import _collectives as collectives
from ringcoll.torch import _overloads as short
from ringcoll.torch._collectives import Reduction, Tensors
from ringcoll.torch._futures import QueuedFuture, running
from ringcoll.torch._overloads import collective
from ringcoll.torch._work import FinishedWork, MessageWork, QueuedWork

NAME = "ringcoll"
_Tensor = torch.Tensor
_UNSET = timedelta(milliseconds=-1)  # the timeout in torch's options, until one is given


def _as_seconds(timeout: timedelta) -> float:
    """To torch, a timeout of zero has run out. To a ring it would mean "never"."""
    return max(timeout.total_seconds(), 1e-6)


def seconds(timeout: timedelta | None) -> float | None:
    """torch's default gives way to RINGCOLL_TIMEOUT."""
    if timeout is None or timeout == dist.default_pg_timeout:
        return None
    return _as_seconds(timeout)


def _plain(values: Any) -> list[Any]:
    """torch's collectives ignore autograd. `.data` also leaves the version counter alone."""
    plain = []
    for value in values:
        if (kind := type(value)) is list or kind is tuple:
            value = _plain(value)
        elif kind is _Tensor or (kind is not Reduction and isinstance(value, _Tensor)):
            if kind is not _Tensor and hasattr(value, "trigger_wait"):
                value = value.trigger_wait()  # the result of a functional collective
            value = value if value.is_sparse else value.data  # which is no alias of a sparse one
        plain.append(value)
    return plain


def _root(opts: Any) -> int:
    return opts.rootRank if opts else 0


def _flat(lists: list[Tensors]) -> Tensors:
    return [x for xs in lists for x in xs]


def _integers(values: Any) -> list[int]:
    return [] if values is None else list(map(operator.index, values))


def _contents(tensor: torch.Tensor) -> str:
    return f"{tensor.numel()} elements of {tensor.dtype}"


@uncompiled
class Group(dist.ProcessGroup):
    """torch calls these methods by name, from Python and from C++. The parameters' names are its.

    A method increments its outputs' version counters where Gloo's does.
    """

    supports_coalescing, supports_splitting = False, True

    def __init__(self, ring: rc.Ring, store: Any) -> None:
        super().__init__(rc.rank(ring), rc.size(ring))
        self.ring, self._store = ring, store
        follow(ring, self._take_core)
        self._timeout = self._core.settings.timeout
        self._name = self._description = ""

    def _take_core(self) -> None:
        self._core, self._messages = core_of(self.ring), messages_of(self.ring)

    def _run(
        self,
        event: str,
        inputs: Tensors,
        outputs: list[Any],
        opts: Any,
        action: Callable[..., None],
        *args: Any,
    ) -> FinishedWork:
        timeout, background = getattr(opts, "timeout", _UNSET), getattr(opts, "asyncOp", True)
        core, plain, outputs, timed = self._core, _plain(args), list(outputs), timeout > _UNSET
        # A call's own timeout must not reach those queued before it.
        is_queued = background or timed or running.ring
        if not (is_queued or is_profiling()):
            core.perform(event, action, core, *plain)
            return FinishedWork(outputs)
        end_event = begin_event(event, inputs) if is_profiling() else None
        call = partial(core.perform, event, action, core, *plain)
        task = partial(
            self._perform, call, outputs, _as_seconds(timeout) if timed else None, end_event
        )
        if not is_queued:
            return FinishedWork(task())
        try:
            work = QueuedWork(outputs, QueuedFuture(self.ring, task))
            if not background:
                work.wait()
            return work
        except Exception as error:
            mark_in_step(error)  # the call has its place in the queue, and must not get another
            raise

    def _perform(
        self,
        call: Callable[[], None],
        outputs: list[Any],
        timeout: float | None,
        end_event: Any,
    ) -> list[Any]:
        try:
            if timeout:
                self._core.set_timeout(timeout)
            call()
            return outputs
        finally:
            if timeout:
                self._core.set_timeout(self._timeout)
            if end_event:
                end_event()

    @collective(short.allreduce)
    def allreduce(self, tensors: Tensors, opts: Any = None) -> FinishedWork:
        each = collectives.allreduce_coalesced if len(tensors) == 1 else collectives.allreduce
        return self._run("all_reduce", tensors, tensors, opts, each, tensors, Reduction.of(opts))

    @collective()
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> FinishedWork:
        increment_version(tensors)
        call = collectives.allreduce_coalesced, tensors, Reduction.of(opts)
        return self._run("all_reduce", tensors, tensors, opts, *call)

    @collective(short.reduce)
    def reduce(self, tensors: Tensors, opts: Any = None) -> FinishedWork:
        call = collectives.reduce, tensors, Reduction.of(opts), _root(opts)
        return self._run("reduce", tensors, tensors, opts, *call)

    @collective(short.broadcast)
    def broadcast(self, tensors: Tensors, opts: Any = None) -> FinishedWork:
        call = collectives.broadcast, tensors, _root(opts), opts.rootTensor if opts else 0
        return self._run("broadcast", tensors, tensors, opts, *call)

    @collective(short.allgather)
    def allgather(
        self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> FinishedWork:
        """Each list gets all of rank 0's tensors, then all of rank 1's, and so on."""
        count, outputs = len(input_tensors), _flat(output_tensors)
        lists = [outs[index::count] for outs in output_tensors for index in range(count)]
        increment_version(outputs)
        call = collectives.all_gather, lists, input_tensors * len(output_tensors)
        return self._run("all_gather", input_tensors, outputs, opts, *call)

    @collective()
    def allgather_coalesced(
        self, output_lists: list[Tensors], input_list: Tensors, opts: Any = None
    ) -> FinishedWork:
        increment_version(_flat(output_lists))
        call = collectives.all_gather, list(zip(*output_lists)), input_list
        return self._run("all_gather", input_list, output_lists, opts, *call)

    @collective()
    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [input], opts)

    @collective()
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> FinishedWork:
        increment_version(outputs)
        call = collectives.all_gather_single, outputs, inputs
        return self._run("all_gather", inputs, outputs, opts, *call)

    @collective(short.reduce_scatter)
    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None
    ) -> FinishedWork:
        increment_version(output_tensors)
        call = collectives.reduce_scatter, output_tensors, input_tensors, Reduction.of(opts)
        return self._run("reduce_scatter", _flat(input_tensors), output_tensors, opts, *call)

    @collective()
    def reduce_scatter_single(
        self, outputTensor: torch.Tensor, inputTensor: torch.Tensor, opts: Any = None
    ) -> Any:
        return self.reduce_scatter_single_coalesced([outputTensor], [inputTensor], opts)

    @collective()
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> FinishedWork:
        increment_version(outputs)
        call = collectives.reduce_scatter_single, outputs, inputs, Reduction.of(opts)
        return self._run("reduce_scatter", inputs, outputs, opts, *call)

    @collective()
    def alltoall(
        self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None
    ) -> FinishedWork:
        call = collectives.all_to_all, output_tensors, input_tensors
        return self._run("all_to_all", input_tensors, output_tensors, opts, *call)

    @collective(short.all_to_all_single)
    def all_to_all_single(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> FinishedWork:
        rows = _integers(output_split_sizes), _integers(input_split_sizes)
        call = collectives.all_to_all_single, output, input, *rows
        return self._run("all_to_all", [input], [output], opts, *call)

    @collective(short.gather)
    def gather(
        self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> FinishedWork:
        outputs = _flat(output_tensors)
        increment_version(outputs)
        call = collectives.gather, outputs, input_tensors[0], _root(opts)
        return self._run("gather", input_tensors, outputs, opts, *call)

    @collective()
    def gather_single(
        self, output: torch.Tensor, input: torch.Tensor, opts: Any = None
    ) -> FinishedWork:
        increment_version(output)
        call = collectives.gather_single, output, input, _root(opts)
        return self._run("gather", [input], [output], opts, *call)

    @collective(short.scatter)
    def scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None
    ) -> FinishedWork:
        inputs = _flat(input_tensors)
        call = collectives.scatter, output_tensors[0], inputs, _root(opts)
        return self._run("scatter", inputs, output_tensors, opts, *call)

    @collective(short.barrier)
    def barrier(self, opts: Any = None) -> FinishedWork:
        return self._run("barrier", [], [], opts, collectives.barrier)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """As on Gloo, the timeout is rank 0's. Every late rank is named in any case."""
        self.barrier(timeout if self.rank() == 0 and seconds(timeout) else None).wait()

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> FinishedWork:
        (x,) = _plain(tensors)
        data = flat(x).view(torch.uint8)
        end_event = begin_event("send", tensors) if is_profiling() else None
        delivery = self._messages.send(
            view(to_host(data) if data.is_cuda else data)[0], _contents(x), dstRank, tag, end_event
        )
        return MessageWork(list(tensors), delivery, self._timeout)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int = 0) -> FinishedWork:
        check_writable(targets := _plain(tensors))
        (x,) = targets

        def store(data: Array) -> None:
            if x.numel():
                write(x, torch.from_numpy(data).view(x.dtype).view(x.shape))

        event = "recvAnySource" if srcRank is None else "recv"
        end_event = begin_event(event, tensors) if is_profiling() else None
        delivery = self._messages.receive(
            _contents(x), srcRank, tag, on_these_streams(store), end_event
        )
        return MessageWork(list(tensors), delivery, self._timeout)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> FinishedWork:
        return self.recv(tensors, None, tag)

    def subgroup(self, members: list[int], timeout: float | None, store: Any) -> "Group":
        """Only the members call this."""
        # MPI's own call would wait without a word.
        self._messages.greet(members, "new_group", timeout)
        return Group(ring_of_members(self.ring, members, timeout=timeout), store)

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "Group | None":
        if not ranks or len(set(ranks) & set(range(self.size()))) != len(ranks):
            raise ValueError(f"ranks must be some of the {self.size()}, each once, not {ranks}")
        if self.rank() not in ranks:
            return None
        name = group_name or f"{self._name}:split:{ranks}"
        store = dist.PrefixStore(f"{name}/", self._store)
        group = self.subgroup(list(ranks), seconds(timeout) or self._timeout, store)
        group._name, group._description = name, group_desc or f"{self._description}:split"
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        self._core.set_timeout(_as_seconds(timeout))
        self._timeout = _as_seconds(timeout)

    def shutdown(self) -> None:
        """Like Gloo, it lets the queued calls finish."""
        self.ring.__exit__(None, None, None)

    def abort(self) -> None:
        self.ring.close()

    @property
    def _device_types(self) -> list[torch.device]:
        """No device while torch is making the group, or it would look for a C++ backend."""
        return [torch.device("cpu")] if self in groups().pg_map else []

    def _get_backend(self, device: torch.device) -> Any:
        """torch asks what the backend supports. This group is its own backend."""
        return self

    def get_group_store(self) -> Any:
        return self._store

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

    # Earlier releases' names.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
