"""The collectives.

Each hands its arguments to a ring's engine, in the order of _collectives.arguments.Arguments. A
second Python frame would be a large part of a small call's time, so they share no helper.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ringcoll._arrays import snapshot
from ringcoll._collectives.tensors import in_this_grad_mode
from ringcoll._ops import Op, Sum
from ringcoll._ring import Ring, communicator_of, engine_of
from ringcoll._ring import world as _world
from ringcoll._runtime.launcher import parent_place

if TYPE_CHECKING:
    import numpy as np
    from mpi4py import MPI

    Comm = MPI.Intracomm | Ring | None
    OpLike = Op | str | np.ufunc | MPI.Op
    Sizes = Literal["balanced"] | Sequence[int] | None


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
    engine = (comm is None and _world.engine) or engine_of(comm, "allreduce", name)
    return engine.call(x, out, "allreduce", op, None, None, None, wide, name, None)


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
    engine = (comm is None and _world.engine) or engine_of(comm, "reduce_scatter", name)
    return engine.call(x, out, "reduce_scatter", op, axis, sizes, None, wide, name, None)


def all_gather(
    x: Any, axis: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """Concatenate every rank's `x` along `axis`, in rank order. Lengths along it may differ."""
    engine = (comm is None and _world.engine) or engine_of(comm, "all_gather", name)
    return engine.call(x, out, "all_gather", None, axis, None, None, None, name, None)


def broadcast(
    x: Any, root: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """Give every rank the root's `x`. The others pass one of the same shape and dtype."""
    engine = (comm is None and _world.engine) or engine_of(comm, "broadcast", name)
    return engine.call(x, out, "broadcast", None, None, None, root, None, name, None)


def grouped_allreduce(
    xs: Any,
    *,
    op: OpLike = Sum,
    wide: bool = True,
    out: Any = None,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """`allreduce` of each tensor in a list, tuple or dict, fused into one pass round the ring."""
    engine = (comm is None and _world.engine) or engine_of(comm, "grouped_allreduce", name)
    return engine.call(xs, out, "grouped_allreduce", op, None, None, None, wide, name, None)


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
    """`reduce_scatter` of each tensor in a list, tuple or dict, fused."""
    engine = (comm is None and _world.engine) or engine_of(comm, "grouped_reduce_scatter", name)
    return engine.call(xs, out, "grouped_reduce_scatter", op, axis, sizes, None, wide, name, None)


def grouped_all_gather(
    xs: Any, axis: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """`all_gather` of each tensor in a list, tuple or dict, fused."""
    engine = (comm is None and _world.engine) or engine_of(comm, "grouped_all_gather", name)
    return engine.call(xs, out, "grouped_all_gather", None, axis, None, None, None, name, None)


def grouped_broadcast(
    xs: Any, root: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """`broadcast` of each tensor in a list, tuple or dict, fused."""
    engine = (comm is None and _world.engine) or engine_of(comm, "grouped_broadcast", name)
    return engine.call(xs, out, "grouped_broadcast", None, None, None, root, None, name, None)


def all_to_all(
    x: Any, axis: int = 0, *, sizes: Sizes = None, comm: Comm = None, name: str | None = None
) -> Any:
    """Send chunk i of `x` along `axis` to rank i, and concatenate what arrives in rank order.

    `sizes` cuts this rank's `x`, as in `reduce_scatter`, and may differ between ranks.
    """
    engine = (comm is None and _world.engine) or engine_of(comm, "all_to_all", name)
    return engine.call(x, None, "all_to_all", None, axis, sizes, None, None, name, None)


def barrier(comm: Comm = None) -> None:
    """Return once every rank has called this."""
    engine_of(comm, "barrier").call((), None, "barrier", None, None, None, None, None, None, None)


def submit(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Run `collective(*args, **kwargs)` in the background. Leave its arrays alone until it is done.

    Calls on one ring run in the order in which they were made, submitted or not.
    """
    if isinstance(collective, partial):
        return submit(collective.func, *collective.args, *args, **collective.keywords | kwargs)
    comm = args[0] if collective is barrier and args else kwargs.get("comm")
    engine = engine_of(comm, getattr(collective, "__name__", "submit"), kwargs.get("name"))
    if getattr(collective, "__module__", None) != __name__:
        return engine.submit(in_this_grad_mode(partial(collective, *args, **kwargs)))
    kept = [*map(snapshot.of_arrays, args[:1]), *map(snapshot.of_option, args[1:])]
    options = {
        key: snapshot.of_arrays(value) if key in ("x", "xs", "out") else snapshot.of_option(value)
        for key, value in kwargs.items()
    }
    out = kwargs.get("out")

    def task() -> Any:
        result = collective(*kept, **options)
        return result if out is None else out

    return engine.submit(in_this_grad_mode(task), waiter_may_run=True)


def rank(comm: Comm = None) -> int:
    """This process's number, from 0. It waits for no other rank."""
    if comm is None and (place := parent_place()):
        return place[0]
    return comm._engine.rank if isinstance(comm, Ring) else communicator_of(comm).Get_rank()


def size(comm: Comm = None) -> int:
    """How many ranks there are. It waits for no other rank."""
    if comm is None and (place := parent_place()):
        return place[1]
    return comm._engine.size if isinstance(comm, Ring) else communicator_of(comm).Get_size()
