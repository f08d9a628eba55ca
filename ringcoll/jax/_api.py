"""The collectives. Each takes the arguments of its namesake in ringcoll, but for `out`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.typing import ArrayLike

from ringcoll import Sum
from ringcoll.jax._arguments import read_call
from ringcoll.jax._call import Transfer, refusing
from ringcoll.jax._primitive import collective

if TYPE_CHECKING:
    from ringcoll._api import Comm, OpLike, Sizes


def allreduce(
    x: ArrayLike, *, op: OpLike = Sum, wide: bool = True, comm: Comm = None, name: str | None = None
) -> jax.Array:
    """Reduce `x` over the ranks. Every rank gets the same bits."""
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
    """Reduce `x` over the ranks, and give rank i the i-th chunk along `axis`."""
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

    JAX needs the result's shape beforehand, so if the ranks' lengths differ, `sizes` lists them.
    """
    return _single(Transfer.ALL_GATHER, x, comm, name, join=(axis, sizes))


def broadcast(
    x: ArrayLike, root: int = 0, *, comm: Comm = None, name: str | None = None
) -> jax.Array:
    """Give every rank the root's `x`. The others pass an array of its shape and dtype."""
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

    Unless all ranks pass the same shape and `sizes`, `recv_sizes` lists the lengths that arrive,
    along `concat_axis`.
    """
    join = axis if concat_axis is None else concat_axis, recv_sizes
    return _single(Transfer.ALL_TO_ALL, x, comm, name, cut=(axis, sizes), join=join)


def grouped_allreduce(
    xs: Any, *, op: OpLike = Sum, wide: bool = True, comm: Comm = None, name: str | None = None
) -> Any:
    """`allreduce` of each leaf of a pytree, fused into one pass."""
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
    """`reduce_scatter` of each leaf of a pytree, fused."""
    return _apply(
        Transfer.REDUCE_SCATTER, True, xs, comm, name, op=op, wide=wide, cut=(axis, sizes)
    )


def grouped_all_gather(
    xs: Any, axis: int = 0, *, sizes: Any = None, comm: Comm = None, name: str | None = None
) -> Any:
    """`all_gather` of each leaf of a pytree, fused.

    `sizes` is one list for all the leaves, or a pytree like `xs` with a list for each.
    """
    return _apply(Transfer.ALL_GATHER, True, xs, comm, name, join=(axis, sizes))


def grouped_broadcast(xs: Any, root: int = 0, *, comm: Comm = None, name: str | None = None) -> Any:
    """`broadcast` of each leaf of a pytree, fused."""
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
    return tree.unflatten(collective.bind(*leaves, call=call))
