"""Checks the arguments that decide the results' shapes. The core checks the rest, when it runs."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from ringcoll._algorithms.layout import balanced
from ringcoll._api import rank, size
from ringcoll._calls.options import integer, read_sizes
from ringcoll._ops import Sum, resolve_op
from ringcoll.jax._call import Call, Chunks, Kind, Lengths

if TYPE_CHECKING:
    from ringcoll._api import Comm


def read_call(
    kind: Kind,
    grouped: bool,
    x: Any,
    comm: Comm,
    name: str | None,
    op: object = Sum,
    wide: bool = True,
    root: object = 0,
    cut: tuple[Any, Any] | None = None,
    join: tuple[Any, Any] | None = None,
) -> tuple[Call, list[jax.Array], Any]:
    """The call, its arrays and their tree. `cut` and `join` are each an axis and its sizes."""
    found, tree = jax.tree.flatten_with_path(x, is_leaf=None if grouped else lambda _: True)
    keys = tuple(jax.tree_util.keystr(path) for path, _ in found) if grouped else None
    leaves = [_array(leaf) for _, leaf in found]
    call = Call(
        kind, keys, comm, name, rank(comm), size(comm), resolve_op(op), wide, integer(root, "root")
    )
    if kind is Kind.ALL_GATHER:
        leaves = [leaf if leaf.ndim else leaf[None] for leaf in leaves]
    shapes = [leaf.shape for leaf in leaves]
    if cut:
        axis = _axis(cut[0], shapes, "axis")
        lengths = [_cut(shape[axis], axis, cut[1], call.ranks) for shape in shapes]
        call = call.replace(cut=Chunks(axis, tuple(lengths)))
        shapes = call.result_shapes(shapes)
    if join:
        axis, sizes = _axis(join[0], shapes, "concat_axis" if cut else "axis"), join[1]
        is_shared = not grouped or sizes is None or _is_list_of_lengths(sizes)
        each = [sizes] * len(shapes) if is_shared else tree.flatten_up_to(sizes)
        lengths = [_join(shape[axis], given, call) for shape, given in zip(shapes, each)]
        call = call.replace(join=Chunks(axis, tuple(lengths)))
    return call, leaves, tree


def _array(value: Any) -> jax.Array:
    if value is None:
        raise TypeError("None is not an array: JAX needs the shape and dtype on every rank")
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"dtype {array.dtype} is not supported: pass jax.random.key_data(key)")
    return array


def _axis(given: object, shapes: list[tuple[int, ...]], what: str) -> int:
    """From 0 where it can be, so that an all-to-all's two axes count from the same end."""
    axis = integer(given, what)
    for shape in shapes:
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{what} {axis} is out of range for shape {shape}")
    return axis % len(shapes[0]) if len(shapes) == 1 else axis


def _cut(length: int, axis: int, sizes: object, ranks: int) -> Lengths:
    if sizes is None and length % ranks:
        raise ValueError(
            f"length {length} along axis {axis} does not divide among {ranks} ranks: "
            'pass sizes="balanced", or a list of lengths with one per rank'
        )
    if sizes is None or isinstance(lengths := read_sizes(sizes, ranks), str):
        return balanced(length, ranks)
    if sum(lengths) != length:
        raise ValueError(f"sizes add up to {sum(lengths)}, but axis {axis} has length {length}")
    return lengths


def _join(own: int, sizes: object, call: Call) -> Lengths:
    if sizes is None:
        return (own,) * call.ranks
    what = call.kind.arriving
    if isinstance(sizes, str) or isinstance(lengths := read_sizes(sizes, call.ranks), str):
        raise ValueError(f"{what} must be a list of lengths with one per rank, not {sizes!r}")
    if lengths[call.rank] != own:
        raise ValueError(f"{what} is {list(lengths)}, but rank {call.rank} has length {own}")
    return lengths


def _is_list_of_lengths(sizes: Any) -> bool:
    if isinstance(sizes, list | tuple):
        return all(isinstance(length, Integral) for length in sizes)
    return bool(jax.tree_util.all_leaves([sizes]))
