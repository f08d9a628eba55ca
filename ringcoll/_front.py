"""All that the front ends may use of the core, besides its public names."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from ringcoll._algorithms.choose import Collective
from ringcoll._algorithms.layout import Shape, balanced
from ringcoll._arrays.elements import BFLOAT16, Array, element_of
from ringcoll._arrays.operands import PYTHON_VALUE, TENSOR, Operand, read_input
from ringcoll._arrays.staging import on_these_streams, to_host, write
from ringcoll._arrays.torch_tensors import (
    RequiresGrad,
    check_writable,
    flat,
    overlapping,
    view,
    wants_grad,
)
from ringcoll._caller import call_site, deferred_sites
from ringcoll._calls import functions
from ringcoll._calls.agreement import blame_minority
from ringcoll._calls.functions import Function
from ringcoll._calls.op_names import resolve_op
from ringcoll._calls.options import check_root, integer, read_options, read_sizes
from ringcoll._calls.shapes import ANY, RULES, Lengths, Split, axis_in, lengths_of, split_of
from ringcoll._errors import is_in_step, log, mark_in_step, name_ranks, summarize
from ringcoll._extension import native
from ringcoll._health.deadlines import MpiLabel
from ringcoll._kernels.arithmetic import narrow, widen
from ringcoll._kernels.kernel import TYPE_CODES
from ringcoll._ops import Op, Sum
from ringcoll._origins import is_mpi_world
from ringcoll._ring import Ring, attachment_of, communicator_for, mpi_comm_of, ring_of_members
from ringcoll._runtime.callbacks import current_origin, run_from
from ringcoll._runtime.clock import awake_seconds
from ringcoll._runtime.float_mode import in_default_float_mode
from ringcoll._runtime.launcher import torchrun_place
from ringcoll._runtime.lock import Lock
from ringcoll._settings import Settings, read_settings
from ringcoll._trace.recorder import recorder
from ringcoll._trace.streams import start_stream, stop_stream
from ringcoll._transport.messages import Delivery, Messages
from ringcoll._transport.mpi.library import allows_threads, load_mpi
from ringcoll._transport.mpi.members import meet_members
from ringcoll._transport.shared_files import Unavailable
from ringcoll._transport.topology import Topology

Result = TypeVar("Result")


class Core(Protocol):
    """What stands behind a ring."""

    rank: int
    size: int
    topology: Topology
    # It takes a Function, x, out, a name, and the options that _calls/options.py reads.
    call: Callable[..., Any]

    @property
    def settings(self) -> Settings: ...
    @property
    def is_open(self) -> bool: ...
    def set_timeout(self, seconds: float) -> None: ...
    def submit(self, task: Callable[[], Any]) -> Future[Any]: ...
    def share(self, value: object, name: str | None = None) -> list[Any]: ...
    def perform(self, doing: str, task: Callable[..., Result], *args: Any) -> Result: ...
    def refuse(self, error: Exception, doing: str) -> Exception: ...
    def refuse_later(self, error: BaseException, doing: str) -> None: ...
    def give_up(self, error: BaseException) -> None: ...


def core_of(comm: object, doing: str = "") -> Core:
    return communicator_for(comm, doing)


def follow(ring: Ring, method: Callable[[], None]) -> None:
    """Call `method` now, and again whenever a reset has given the ring a new core."""
    ring._followers.append(weakref.WeakMethod(method))
    method()


def meet_in_world(members: list[int], label: str, **settings: Any) -> None:
    """Return once all these ranks have called this. Unlike `ring_of_members`, it has a deadline."""
    meet_members(members, read_settings(settings), label)


def messages_of(ring: Ring) -> Messages:
    core = ring._communicator
    return Messages(ring._rendezvous.carrier(), core.monitor, core.connection.waiter, core.give_up)


def split_for(function: Function, shape: Shape, ranks: int, **options: Any) -> Split:
    """What a call would do to an input of this shape. It raises what the call would."""
    assert function.collective
    return split_of(shape, RULES[function.collective], read_options(ranks, options), ranks)
