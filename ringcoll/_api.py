"""The collectives.

Each hands its arguments to a ring's Communicator. A second Python frame would be a large part of a
small call's time, so they share no helper.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ringcoll._arrays.elements import Array
from ringcoll._caller import call_site
from ringcoll._calls.functions import (
    ALL_GATHER,
    ALL_TO_ALL,
    ALLREDUCE,
    BARRIER,
    BROADCAST,
    GATHER,
    GROUPED_ALL_GATHER,
    GROUPED_ALLREDUCE,
    GROUPED_BROADCAST,
    GROUPED_REDUCE_SCATTER,
    REDUCE,
    REDUCE_SCATTER,
    SCAN,
    SCATTER,
)
from ringcoll._calls.snapshot import task_for
from ringcoll._communicator import Stats
from ringcoll._ops import Op, Sum
from ringcoll._ring import Ring, communicator_for, place_in, reset_ring, way_in
from ringcoll._ring import world as _world
from ringcoll._runtime.torch_compile import hide_from_torch_compile

if TYPE_CHECKING:
    import numpy as np
    from mpi4py import MPI
    from numpy.typing import DTypeLike

    Comm = MPI.Intracomm | Ring | None
    OpLike = Op | str | np.ufunc | MPI.Op
    Sizes = Literal["balanced"] | Sequence[int] | None

hide_from_torch_compile()


def allreduce(
    x: Any,
    *,
    op: OpLike = Sum,
    wide: bool = True,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """Reduce `x` over the ranks. Every rank gets the same bits."""
    call = (comm is None and _world.call) or way_in(comm, "allreduce", name)
    return call(ALLREDUCE, x, out, name, op=op, wide=wide)


def reduce_scatter(
    x: Any,
    axis: int = 0,
    *,
    op: OpLike = Sum,
    sizes: Sizes = None,
    wide: bool = True,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """Reduce `x` over the ranks, and give rank i the i-th chunk along `axis`.

    The length must divide by the rank count, unless `sizes` is "balanced" (as numpy.array_split
    cuts) or a list of lengths, one per rank.
    """
    call = (comm is None and _world.call) or way_in(comm, "reduce_scatter", name)
    return call(REDUCE_SCATTER, x, out, name, op=op, axis=axis, sizes=sizes, wide=wide)


def all_gather(
    x: Any,
    axis: int = 0,
    *,
    return_sizes: bool = False,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """Concatenate every rank's `x` along `axis`, in rank order. Lengths along it may differ.

    With `return_sizes`, it returns the result and the list of those lengths.
    """
    call = (comm is None and _world.call) or way_in(comm, "all_gather", name)
    return call(ALL_GATHER, x, out, name, axis=axis, return_sizes=return_sizes)


def broadcast(
    x: Any, root: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """Give every rank the root's `x`. The others pass None, or one of its shape and dtype."""
    call = (comm is None and _world.call) or way_in(comm, "broadcast", name)
    return call(BROADCAST, x, out, name, root=root)


def all_to_all(
    x: Any,
    axis: int = 0,
    *,
    sizes: Sizes = None,
    concat_axis: int | None = None,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """Send chunk i of `x` along `axis` to rank i, and concatenate what arrives in rank order.

    `sizes` cuts this rank's `x`, as in `reduce_scatter`, and may differ between ranks. With a
    `concat_axis` other than `axis`, they must be equal, and the lengths along that may differ.
    """
    call = (comm is None and _world.call) or way_in(comm, "all_to_all", name)
    return call(ALL_TO_ALL, x, out, name, axis=axis, sizes=sizes, concat_axis=concat_axis)


def reduce(
    x: Any,
    root: int = 0,
    *,
    op: OpLike = Sum,
    wide: bool = True,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """The bits of `allreduce` on the root, and None on the other ranks."""
    call = (comm is None and _world.call) or way_in(comm, "reduce", name)
    return call(REDUCE, x, out, name, root=root, op=op, wide=wide)


def gather(
    x: Any,
    root: int = 0,
    *,
    axis: int = 0,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """The result of `all_gather` on the root, and None on the other ranks."""
    call = (comm is None and _world.call) or way_in(comm, "gather", name)
    return call(GATHER, x, out, name, root=root, axis=axis)


def scatter(
    x: Any,
    root: int = 0,
    *,
    axis: int = 0,
    sizes: Sizes = None,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """Give rank i chunk i of the root's `x`, cut as in `reduce_scatter`. Others may pass None."""
    call = (comm is None and _world.call) or way_in(comm, "scatter", name)
    return call(SCATTER, x, out, name, root=root, axis=axis, sizes=sizes)


def scan(
    x: Any,
    *,
    exclusive: bool = False,
    op: OpLike = Sum,
    wide: bool = True,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """Reduce `x` over ranks 0 to this one, in rank order.

    `exclusive` leaves this rank out, so that rank 0 gets the operation's identity.
    """
    call = (comm is None and _world.call) or way_in(comm, "scan", name)
    return call(SCAN, x, out, name, exclusive=exclusive, op=op, wide=wide)


def grouped_allreduce(
    xs: Any,
    *,
    op: OpLike = Sum,
    wide: bool = True,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """`allreduce` of each tensor in nested lists, tuples or dicts, fused into one pass."""
    call = (comm is None and _world.call) or way_in(comm, "grouped_allreduce", name)
    return call(GROUPED_ALLREDUCE, xs, out, name, op=op, wide=wide)


def grouped_reduce_scatter(
    xs: Any,
    axis: int = 0,
    *,
    op: OpLike = Sum,
    sizes: Sizes = None,
    wide: bool = True,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """`reduce_scatter` of each tensor in nested lists, tuples or dicts, fused."""
    call = (comm is None and _world.call) or way_in(comm, "grouped_reduce_scatter", name)
    return call(GROUPED_REDUCE_SCATTER, xs, out, name, op=op, axis=axis, sizes=sizes, wide=wide)


def grouped_all_gather(
    xs: Any, axis: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """`all_gather` of each tensor in nested lists, tuples or dicts, fused."""
    call = (comm is None and _world.call) or way_in(comm, "grouped_all_gather", name)
    return call(GROUPED_ALL_GATHER, xs, out, name, axis=axis)


def grouped_broadcast(
    xs: Any, root: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """`broadcast` of each tensor in nested lists, tuples or dicts, fused."""
    call = (comm is None and _world.call) or way_in(comm, "grouped_broadcast", name)
    return call(GROUPED_BROADCAST, xs, out, name, root=root)


def barrier(comm: Comm = None) -> None:
    """Return once every rank has called this."""
    call = (comm is None and _world.call) or way_in(comm, "barrier", None)
    call(BARRIER, (), None, None)


def empty(
    shape: int | Sequence[int],
    dtype: DTypeLike = float,
    *,
    per: Literal["rank", "host"] = "rank",
    comm: Comm = None,
) -> Array:
    """As numpy.empty, but in memory that the ring's ranks on this host share. All call it together.

    With per="rank", each has its own, of any shape, and the others read it without a copy. With
    per="host", they all get the same memory, as `out` for allreduce, all_gather and broadcast.
    """
    return communicator_for(comm, "empty").empty(shape, dtype, per)


def stats(comm: Comm = None) -> Stats:
    """This rank's calls, messages and bytes sent so far, and its time waiting for others."""
    return communicator_for(comm, "stats").stats()


def submit(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Run `collective(*args, **kwargs)` in the background. Leave its arrays alone until it is done.

    Calls on one ring run in the order in which they were made, submitted or not.
    """
    is_ours = getattr(collective, "__module__", None) == __name__
    if not (is_ours or callable(collective)):
        raise TypeError(f"submit takes a function, not {type(collective).__name__}")
    if not is_ours and isinstance(collective, partial):
        return submit(collective.func, *collective.args, *args, **collective.keywords | kwargs)
    comm = args[0] if collective is barrier and args else kwargs.get("comm")
    doing = getattr(collective, "__name__", "submit")
    ring = (comm is None and _world.communicator) or communicator_for(
        comm, doing, kwargs.get("name")
    )
    try:
        try:
            task = task_for(collective, args, kwargs, is_ours)
        except BaseException as error:
            if is_ours:
                ring.refuse_later(error, doing)
            raise
        return ring.submit(task, call_site(), doing if is_ours else None)
    except BaseException as error:
        ring.abandon_unless_told(error)  # an interrupt, before or after the call was queued
        raise


def reset(comm: Comm = None) -> None:
    """X"""
    reset_ring(comm)


def rank(comm: Comm = None) -> int:
    """This process's number, from 0. It waits for no other rank."""
    return place_in(comm)[0]


def size(comm: Comm = None) -> int:
    """How many ranks there are. It waits for no other rank."""
    return place_in(comm)[1]
