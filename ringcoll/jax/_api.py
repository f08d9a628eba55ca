"""The collectives. Each takes the arguments of its namesake in ringcoll, but for `out`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ringcoll import Sum, rank, size
from ringcoll.jax._arguments import as_array, is_key, read_call, read_permutation
from ringcoll.jax._call import TracedCall, Transfer, refusing
from ringcoll.jax._primitive import collective

if TYPE_CHECKING:
    from ringcoll._api import Comm, OpLike, Sizes


def allreduce(
    x: ArrayLike, *, op: OpLike = Sum, wide: bool = True, comm: Comm = None, name: str | None = None
) -> jax.Array:
    """Reduce `x` over the ranks. Every rank gets the same bits.

    Parameters
    ----------
    x, op, wide, comm, name
        As for `ringcoll.allreduce`. Only `x` may be traced.

    Returns
    -------
    jax.Array
        With `Sum` or `Average`, its gradient is an allreduce.

    Raises
    ------
    TypeError, ValueError
        For bad arguments.
    RingError
        As in the core. Compiled code raises `jax.errors.JaxRuntimeError` in its place.

    Examples
    --------
    On two ranks:

    >>> jax.jit(rj.allreduce)(jnp.ones(2))
    Array([2., 2.], dtype=float32)
    """
    return _single(Transfer.ALLREDUCE, x, comm, name, op=op, wide=wide)


def reduce_scatter(
    x: ArrayLike,
    axis: int = 0,
    *,
    op: OpLike = Sum,
    sizes: Sizes = None,
    wide: bool = True,
    comm: Comm = None,
    name: str | None = None,
) -> jax.Array:
    """Reduce `x` over the ranks, and give rank i the i-th chunk along `axis`.

    Parameters
    ----------
    x, axis, op, sizes, wide, comm, name
        As for `ringcoll.reduce_scatter`. Only `x` may be traced.

    Returns
    -------
    jax.Array
        This rank's chunk. Its gradient is an all-gather.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rj.reduce_scatter(jnp.ones(4))
    Array([2., 2.], dtype=float32)
    """
    return _single(Transfer.REDUCE_SCATTER, x, comm, name, op=op, wide=wide, cut=(axis, sizes))


def all_gather(
    x: ArrayLike,
    axis: int = 0,
    *,
    sizes: Sequence[int] | None = None,
    comm: Comm = None,
    name: str | None = None,
) -> jax.Array:
    """Concatenate every rank's `x` along `axis`, in rank order.

    Parameters
    ----------
    x, axis, comm, name
        As for `ringcoll.all_gather`. Only `x` may be traced.
    sizes : list of int, optional
        The ranks' lengths, if they differ: JAX needs the result's shape beforehand.

    Returns
    -------
    jax.Array
        Its gradient is a reduce-scatter.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rj.all_gather(jnp.arange(rc.rank() + 1), sizes=[1, 2])
    Array([0, 0, 1], dtype=int32)
    """
    return _single(Transfer.ALL_GATHER, x, comm, name, join=(axis, sizes))


def broadcast(
    x: ArrayLike, root: int = 0, *, comm: Comm = None, name: str | None = None
) -> jax.Array:
    """Give every rank the root's `x`. The others pass an array of its shape and dtype.

    Parameters
    ----------
    x, root, comm, name
        As for `ringcoll.broadcast`. Only `x` may be traced.

    Returns
    -------
    jax.Array
        Its gradient is the sum on the root, and zero elsewhere.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rj.broadcast(jnp.full(2, rc.rank(), int), root=1)
    Array([1, 1], dtype=int32)
    """
    return _single(Transfer.BROADCAST, x, comm, name, root=root)


def all_to_all(
    x: ArrayLike,
    axis: int = 0,
    *,
    sizes: Sizes = None,
    concat_axis: int | None = None,
    recv_sizes: Sequence[int] | None = None,
    comm: Comm = None,
    name: str | None = None,
) -> jax.Array:
    """Send chunk i of `x` along `axis` to rank i, and concatenate what arrives in rank order.

    Parameters
    ----------
    x, axis, sizes, concat_axis, comm, name
        As for `ringcoll.all_to_all`. Only `x` may be traced.
    recv_sizes : list of int, optional
        The lengths that arrive, unless all ranks pass the same shape and `sizes`.

    Returns
    -------
    jax.Array
        Its gradient is the reverse exchange.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rj.all_to_all(jnp.full(2, rc.rank(), int))
    Array([0, 1], dtype=int32)
    """
    join = axis if concat_axis is None else concat_axis, recv_sizes
    return _single(Transfer.ALL_TO_ALL, x, comm, name, cut=(axis, sizes), join=join)


def ppermute(
    x: Any, perm: Iterable[tuple[int, int]], *, comm: Comm = None, name: str | None = None
) -> Any:
    """Send `x` along each (source, destination) pair of `perm`.

    Parameters
    ----------
    x : array or pytree
        Of the same shapes on every rank.
    perm : list of pairs of int
        The same on every rank.
    comm, name
        As for `allreduce`.

    Returns
    -------
    array or pytree
        What was sent to this rank, or zeros if it is nobody's destination.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> int(rj.ppermute(jnp.array(rc.rank()), [(0, 1), (1, 0)])) == 1 - rc.rank()
    True
    """
    with refusing(comm, "ppermute"):
        me, ranks = rank(comm), range(size(comm))
        targets = read_permutation(perm, len(ranks))
        leaves, tree = jax.tree.flatten(x, is_leaf=lambda leaf: leaf is None)
        leaves = list(map(as_array, leaves))
    sizes = [int(targets.get(me) == each) for each in ranks]
    arriving = [int(targets.get(each) == me) for each in ranks]
    name = f"{name or 'ppermute'}: {targets} of {tree}"

    def move(leaf: jax.Array) -> jax.Array:
        sent = leaf[None][: sum(sizes)]
        arrived = all_to_all(sent, sizes=sizes, recv_sizes=arriving, comm=comm, name=name)
        # It uses `arrived` even where that is empty, so that every rank makes the backward call.
        return jnp.concatenate([arrived, jnp.zeros_like(leaf)[None][sum(arriving) :]])[0]

    return tree.unflatten(map(move, leaves))


def grouped_allreduce(
    xs: Any, *, op: OpLike = Sum, wide: bool = True, comm: Comm = None, name: str | None = None
) -> Any:
    """`allreduce` of each leaf of a pytree, fused into one pass.

    Parameters
    ----------
    xs : pytree
        Of arrays.
    op, wide, comm, name
        As for `allreduce`.

    Returns
    -------
    pytree
        With the structure of `xs`.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rj.grouped_allreduce({"bias": jnp.ones(1)})
    {'bias': Array([2.], dtype=float32)}
    """
    return _apply(Transfer.ALLREDUCE, True, xs, comm, name, op=op, wide=wide)


def grouped_reduce_scatter(
    xs: Any,
    axis: int = 0,
    *,
    op: OpLike = Sum,
    sizes: Sizes = None,
    wide: bool = True,
    comm: Comm = None,
    name: str | None = None,
) -> Any:
    """`reduce_scatter` of each leaf of a pytree, fused.

    Parameters
    ----------
    xs : pytree
        Of arrays.
    axis, op, sizes, wide, comm, name
        As for `reduce_scatter`.

    Returns
    -------
    pytree
        With the structure of `xs`.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rj.grouped_reduce_scatter([jnp.ones(2)])
    [Array([2.], dtype=float32)]
    """
    return _apply(
        Transfer.REDUCE_SCATTER, True, xs, comm, name, op=op, wide=wide, cut=(axis, sizes)
    )


def grouped_all_gather(
    xs: Any, axis: int = 0, *, sizes: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """`all_gather` of each leaf of a pytree, fused.

    Parameters
    ----------
    xs : pytree
        Of arrays.
    axis, comm, name
        As for `all_gather`.
    sizes : list of int or pytree, optional
        One list for all the leaves, or a pytree like `xs` with a list for each.

    Returns
    -------
    pytree
        With the structure of `xs`.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    On two ranks:

    >>> rj.grouped_all_gather([jnp.array([rc.rank()])])
    [Array([0, 1], dtype=int32)]
    """
    return _apply(Transfer.ALL_GATHER, True, xs, comm, name, join=(axis, sizes))


def grouped_broadcast(xs: Any, root: int = 0, *, comm: Comm = None, name: str | None = None) -> Any:
    """`broadcast` of each leaf of a pytree, fused.

    Parameters
    ----------
    xs : pytree
        Of arrays.
    root, comm, name
        As for `broadcast`.

    Returns
    -------
    pytree
        With the structure of `xs`.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `allreduce`.

    Examples
    --------
    >>> rj.grouped_broadcast({"step": jnp.array([7 + rc.rank()])})
    {'step': Array([7], dtype=int32)}
    """
    return _apply(Transfer.BROADCAST, True, xs, comm, name, root=root)


def _single(
    kind: Transfer, x: ArrayLike, comm: Comm, name: str | None, **options: Any
) -> jax.Array:
    result: jax.Array = _apply(kind, False, x, comm, name, **options)
    return result


def _apply(
    kind: Transfer, grouped: bool, x: Any, comm: Comm, name: str | None, **options: Any
) -> Any:
    with refusing(comm, kind.function(grouped).name):
        call, leaves, tree = read_call(kind, grouped, x, comm, name, **options)
    return tree.unflatten(_bind(call, leaves))


def _bind(call: TracedCall, leaves: list[jax.Array]) -> list[jax.Array]:
    """A random key travels as its words, along an axis that leaves the call's own as they are."""
    if not any(map(is_key, leaves)):
        return list(collective.bind(*leaves, call=call))
    chunks = call.cut or call.join
    place = 0 if chunks and chunks.axis < 0 else -1
    words = [jnp.moveaxis(jax.random.key_data(x), -1, place) if is_key(x) else x for x in leaves]
    return [
        jax.random.wrap_key_data(jnp.moveaxis(result, place, -1), impl=jax.random.key_impl(x))
        if is_key(x)
        else result
        for x, result in zip(leaves, collective.bind(*words, call=call))
    ]
