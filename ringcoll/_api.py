"""The collectives.

Each hands its arguments to a ring's Communicator. A second Python frame would be a large part of a
small call's time, so they share no helper. Their overloads are in __init__.pyi. The examples run as
tests, after `import numpy as np, ringcoll as rc`.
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
    from numpy.typing import DTypeLike, NDArray

    Comm = MPI.Comm | Ring | None
    OpLike = Op | str | np.ufunc | MPI.Op
    Sizes = Literal["balanced"] | Sequence[int] | NDArray[np.integer[Any]] | None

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
    """Reduce `x` over the ranks. Every rank gets the same bits.

    Parameters
    ----------
    x : array_like, tensor or number
        Of the same shape and dtype on every rank.
    op : Op, str, MPI.Op or ufunc
        `Sum`, `Average`, `Min`, `Max`, `Product` or `Adasum`, or its name; one of MPI's own ops;
        or an associative binary ufunc.
    wide : bool
        Whether half precision is added as float32, and rounded once.
    out : ndarray or tensor, optional
        Where to put the result. Pass `x` to work in place.
    comm : MPI.Comm or Ring, optional
        The ranks that take part. The world by default.
    name : str, optional
        A label for errors and traces. All ranks must give the same.

    Returns
    -------
    ndarray, tensor or number
        `out`, or a new value of the kind of `x`.

    Raises
    ------
    TypeError, ValueError
        For bad arguments. The other ranks get a `PeerError`, and nothing is written.
    MismatchError
        If the ranks made different calls. Nothing is written.
    PeerError
        If another rank has failed or left.
    RingTimeoutError
        If a rank has not come within the timeout. See `reset`.

    Examples
    --------
    On two ranks:

    >>> rc.allreduce(np.array([1.0, 2.0]) * (rc.rank() + 1))
    array([3., 6.])
    """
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

    Parameters
    ----------
    x : array_like or tensor
        Of the same shape and dtype on every rank.
    axis : int
        The one to cut.
    sizes : "balanced" or list of int, optional
        How to cut: as `numpy.array_split` does, or a length for each rank. By default, equally.
    op, wide, out, comm, name
        As for `allreduce`.

    Returns
    -------
    ndarray or tensor
        This rank's chunk.

    Raises
    ------
    TypeError, ValueError
        For bad arguments, such as a length that does not divide among the ranks.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rc.reduce_scatter(np.ones((2, 6)), axis=1)
    array([[2., 2., 2.],
           [2., 2., 2.]])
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
    """Concatenate every rank's `x` along `axis`, in rank order.

    Parameters
    ----------
    x : array_like, tensor or number
        Its length along `axis` may differ between ranks. Numbers become a vector.
    axis : int
        The one to join along.
    return_sizes : bool
        Whether to return each rank's length too.
    out, comm, name
        As for `allreduce`.

    Returns
    -------
    ndarray or tensor
        With `return_sizes`, a pair of that and the list of lengths.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rc.all_gather(np.arange(rc.rank() + 1), return_sizes=True)
    (array([0, 0, 1]), [1, 2])
    """
    call = (comm is None and _world.call) or way_in(comm, "all_gather", name)
    return call(ALL_GATHER, x, out, name, axis=axis, return_sizes=return_sizes)


def broadcast(
    x: Any, root: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """Give every rank the root's `x`.

    Parameters
    ----------
    x : array_like, tensor, number, str or None
        The other ranks pass None, or one of the root's shape and dtype.
    root : int
        The rank that sends.
    out, comm, name
        As for `allreduce`.

    Returns
    -------
    ndarray, tensor, number or str
        The root's value.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        As for `allreduce`.

    Examples
    --------
    >>> rc.broadcast(np.arange(3) if rc.rank() == 0 else None)
    array([0, 1, 2])
    """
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

    Parameters
    ----------
    x : array_like or tensor
        The chunks for all ranks.
    axis : int
        The one to cut.
    sizes : "balanced" or list of int, optional
        How to cut this rank's `x`, as for `reduce_scatter`. It may differ between ranks.
    concat_axis : int, optional
        The one to join along, if not `axis`. Then the lengths along it may differ between ranks,
        and `sizes` may not.
    out, comm, name
        As for `allreduce`.

    Returns
    -------
    ndarray or tensor
        The chunks that were sent to this rank.

    Raises
    ------
    TypeError, ValueError
        For bad arguments, such as `sizes` that do not add up to the length.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks, from a row each to two columns each:

    >>> rc.all_to_all(np.full((1, 4), rc.rank()), axis=1, concat_axis=0)
    array([[0, 0],
           [1, 1]])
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
    """Reduce `x` over the ranks, for one of them.

    Parameters
    ----------
    x
        As for `allreduce`.
    root : int
        The rank that gets the result. The others ignore `out`.
    op, wide, out, comm, name
        As for `allreduce`.

    Returns
    -------
    ndarray, tensor, number or None
        The bits of `allreduce` on the root, and None elsewhere.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rc.reduce(1.5) == (3.0 if rc.rank() == 0 else None)
    True
    """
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
    """Concatenate every rank's `x` along `axis`, for one of them.

    Parameters
    ----------
    x, axis
        As for `all_gather`.
    root : int
        The rank that gets the result. The others ignore `out`.
    out, comm, name
        As for `allreduce`.

    Returns
    -------
    ndarray, tensor or None
        The result of `all_gather` on the root, and None elsewhere.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> losses = rc.gather(0.5 * rc.rank())
    >>> losses is None if rc.rank() else list(losses) == [0.0, 0.5]
    True
    """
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
    """Give rank i chunk i of the root's `x`.

    Parameters
    ----------
    x : array_like, tensor or None
        The other ranks may pass None.
    root : int
        The rank that sends.
    axis, sizes
        As for `reduce_scatter`.
    out, comm, name
        As for `allreduce`.

    Returns
    -------
    ndarray or tensor
        This rank's chunk.

    Raises
    ------
    TypeError, ValueError
        For bad arguments, such as a length that does not divide among the ranks.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rc.scatter(np.ones((6, 4)) if rc.rank() == 0 else None).shape
    (3, 4)
    """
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

    Parameters
    ----------
    exclusive : bool
        Whether to leave this rank out. Rank 0 then gets the op's identity.
    x, op, wide, out, comm, name
        As for `allreduce`.

    Returns
    -------
    ndarray, tensor or number
        `out`, or a new value of the kind of `x`.

    Raises
    ------
    TypeError, ValueError
        For bad arguments, such as the ops `Average` and `Adasum`.
    RingError
        As for `allreduce`.

    Examples
    --------
    Where this rank's ten rows start in the whole table:

    >>> rc.scan(10, exclusive=True) == 10 * rc.rank()
    True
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
    """`allreduce` of each tensor in a group, fused into one pass and with the same bits.

    Parameters
    ----------
    xs : list, tuple or dict
        Arrays, tensors and numbers of any shapes and dtypes, nested up to 64 deep.
    out : list, tuple or dict, optional
        Where to put the results, in the structure of `xs`. Pass `xs` to work in place.
    op, wide, comm, name
        As for `allreduce`.

    Returns
    -------
    list, tuple or dict
        The results, in the structure of `xs`.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rc.grouped_allreduce({"gradient": np.ones(2), "loss": 0.25})
    {'gradient': array([2., 2.]), 'loss': 0.5}
    """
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
    """`reduce_scatter` of each tensor in a group, fused into one pass.

    Parameters
    ----------
    xs, out
        As for `grouped_allreduce`.
    axis, sizes
        As for `reduce_scatter`, for every tensor.
    op, wide, comm, name
        As for `allreduce`.

    Returns
    -------
    list, tuple or dict
        The results, in the structure of `xs`.

    Raises
    ------
    TypeError, ValueError
        For bad arguments, such as a length that does not divide among the ranks.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rc.grouped_reduce_scatter([np.ones(2), np.ones(4)])
    [array([2.]), array([2., 2.])]
    """
    call = (comm is None and _world.call) or way_in(comm, "grouped_reduce_scatter", name)
    return call(GROUPED_REDUCE_SCATTER, xs, out, name, op=op, axis=axis, sizes=sizes, wide=wide)


def grouped_all_gather(
    xs: Any, axis: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """`all_gather` of each tensor in a group, fused into one pass.

    Parameters
    ----------
    xs, out
        As for `grouped_allreduce`.
    axis : int
        The one to join along, in every tensor.
    comm, name
        As for `allreduce`.

    Returns
    -------
    list, tuple or dict
        The results, in the structure of `xs`.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rc.grouped_all_gather({"id": np.array([rc.rank()]), "score": np.ones(1)})
    {'id': array([0, 1]), 'score': array([1., 1.])}
    """
    call = (comm is None and _world.call) or way_in(comm, "grouped_all_gather", name)
    return call(GROUPED_ALL_GATHER, xs, out, name, axis=axis)


def grouped_broadcast(
    xs: Any, root: int = 0, *, out: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """`broadcast` of each tensor in a group, fused into one pass.

    Parameters
    ----------
    xs, out
        As for `grouped_allreduce`. Every rank passes the same structure.
    root : int
        The rank that sends.
    comm, name
        As for `allreduce`.

    Returns
    -------
    list, tuple or dict
        The results, in the structure of `xs`.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        As for `allreduce`.

    Examples
    --------
    >>> rc.grouped_broadcast({"step": 7 + rc.rank(), "weights": np.full(2, rc.rank())})
    {'step': 7, 'weights': array([0, 0])}
    """
    call = (comm is None and _world.call) or way_in(comm, "grouped_broadcast", name)
    return call(GROUPED_BROADCAST, xs, out, name, root=root)


def barrier(comm: Comm = None) -> None:
    """Return once every rank has called this.

    Parameters
    ----------
    comm : MPI.Comm or Ring, optional
        The world by default.

    Raises
    ------
    RingError
        As for `allreduce`.

    Examples
    --------
    >>> rc.barrier()
    """
    call = (comm is None and _world.call) or way_in(comm, "barrier", None)
    call(BARRIER, (), None, None)


def empty(
    shape: int | Sequence[int],
    dtype: DTypeLike = float,
    *,
    per: Literal["rank", "host"] = "rank",
    comm: Comm = None,
) -> Array:
    """As `numpy.empty`, but in memory that a host's ranks share. All ranks call it together.

    Parameters
    ----------
    shape : int or tuple of int
        With per="rank" it may differ between ranks.
    dtype : data-type
        Any that holds no Python objects.
    per : "rank" or "host"
        With "rank", each has an array of its own, which the others read without a copy. With
        "host", they all get the same memory, as `out` for allreduce, all_gather and broadcast.
    comm : MPI.Comm or Ring, optional
        The world by default.

    Returns
    -------
    ndarray
        A private one, if the ring has no shared memory.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        On every rank, if there is too little memory, and as for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> table = rc.empty(2, int, per="host")
    >>> rc.all_gather([rc.rank()], out=table)
    array([0, 1])
    """
    return communicator_for(comm, "empty").empty(shape, dtype, per)


def stats(comm: Comm = None) -> Stats:
    """What this rank has done on a ring. If it is the first call, all ranks must make it.

    Parameters
    ----------
    comm : MPI.Comm or Ring, optional
        The world by default.

    Returns
    -------
    Stats
        Its `calls`, the `messages` and `bytes` that it sent, its `wait_seconds` for other ranks to
        arrive, and its `link` and `kernels`.

    Raises
    ------
    TypeError, ValueError
        If `comm` is no intracommunicator or Ring, or has been freed.

    Examples
    --------
    >>> before = rc.stats().calls
    >>> rc.barrier()
    >>> rc.stats().calls - before
    1
    """
    return communicator_for(comm, "stats").stats()


def submit(collective: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    """Run `collective(*args, **kwargs)` in the background.

    Calls on one ring run in the order in which they were made, submitted or not.

    Parameters
    ----------
    collective : callable
        One of ringcoll's, or a function of your own that calls them.
    *args, **kwargs
        Its arguments. `comm=` picks the ring. Leave their arrays alone until the call is done.

    Returns
    -------
    concurrent.futures.Future
        Of the call's result or error. It cannot be cancelled.

    Raises
    ------
    TypeError
        If `collective` is not callable.
    RingError
        If the ring is broken or closed, or MPI is below thread level MULTIPLE.

    Examples
    --------
    On two ranks:

    >>> future = rc.submit(rc.allreduce, np.ones(2))
    >>> future.result()
    array([2., 2.])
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
    """Make a ring work again, whatever state it is in. All its ranks call this.

    Pending calls fail, and nothing of earlier calls is left. A `Ring` keeps its settings.

    Parameters
    ----------
    comm : MPI.Comm or Ring, optional
        The world by default.

    Raises
    ------
    RingTimeoutError
        If a rank has not come within the timeout. The reset can then be repeated.
    PeerError
        If another rank has left, or was interrupted in its reset.
    RingError
        If the `Ring` has been closed, or this thread is inside a call on it.

    Examples
    --------
    On two ranks:

    >>> rc.reset()
    >>> rc.allreduce(10)
    20
    """
    reset_ring(comm)


def rank(comm: Comm = None) -> int:
    """This process's number. It waits for no other rank.

    Parameters
    ----------
    comm : MPI.Comm or Ring, optional
        The world by default.

    Returns
    -------
    int
        From 0 to `size(comm) - 1`.

    Raises
    ------
    TypeError, ValueError
        If `comm` is no intracommunicator or Ring, or has been freed.

    Examples
    --------
    On two ranks:

    >>> rc.all_gather(rc.rank())
    array([0, 1])
    """
    return place_in(comm)[0]


def size(comm: Comm = None) -> int:
    """How many ranks there are. It waits for no other rank.

    Parameters
    ----------
    comm : MPI.Comm or Ring, optional
        The world by default.

    Returns
    -------
    int
        Without a launcher, 1.

    Raises
    ------
    TypeError, ValueError
        If `comm` is no intracommunicator or Ring, or has been freed.

    Examples
    --------
    On two ranks:

    >>> rc.size()
    2
    """
    return place_in(comm)[1]
