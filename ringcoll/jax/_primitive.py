"""The one JAX primitive behind all the collectives, and its rules for grad and vmap."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ringcoll import Adasum, Average, Sum
from ringcoll.jax._call import TracedCall, Transfer, refusing
from ringcoll.jax._execution import ORDERED, lower, run_eagerly

_TRANSPOSES = {
    Transfer.ALLREDUCE: Transfer.ALLREDUCE,
    Transfer.REDUCE_SCATTER: Transfer.ALL_GATHER,
    Transfer.ALL_GATHER: Transfer.REDUCE_SCATTER,
    Transfer.BROADCAST: Transfer.ALLREDUCE,
    Transfer.ALL_TO_ALL: Transfer.ALL_TO_ALL,
}


def _describe_results(*xs: ShapedArray, call: TracedCall) -> tuple[list[ShapedArray], set[Any]]:
    shapes = call.result_shapes([x.shape for x in xs])
    return [ShapedArray(shape, x.dtype) for shape, x in zip(shapes, xs)], {ORDERED}


def _jvp(xs: Sequence[Any], tangents: Sequence[Any], *, call: TracedCall) -> tuple[Any, list[Any]]:
    """Leaves whose tangent is zero take part too, as it may not be zero on another rank."""
    with refusing(call.comm, call.function.name):
        if call.op not in (Sum, Average):
            raise TypeError(
                f"{call} has no gradient with op={call.op}: pass jax.lax.stop_gradient(x)"
            )
    results = collective.bind(*xs, call=call)
    inexact = [
        index for index, x in enumerate(xs) if jnp.issubdtype(jnp.result_type(x), jnp.inexact)
    ]
    dense = [ad.instantiate_zeros(tangents[index]) for index in inexact]
    moved = dict(zip(inexact, collective.bind(*dense, call=call.of_leaves(inexact))))
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [moved.get(index, zero) for index, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *xs: Any, call: TracedCall) -> list[Any]:
    """Of the linear map from all ranks' inputs to all ranks' results."""
    transposed = call.replace(
        kind=_TRANSPOSES[call.kind],
        name="backward" if call.name is None else f"{call.name}, backward",
        op=call.op if call.kind is Transfer.ALLREDUCE else Sum,
        cut=call.join,
        join=call.cut,
        is_transposed=True,
    )
    grads = collective.bind(*map(ad.instantiate_zeros, cotangents), call=transposed)
    if call.op != transposed.op:  # an average, whose gather does not divide
        grads = [grad / call.ranks for grad in grads]
    if call.kind is Transfer.BROADCAST:
        # Not plain zeros: a second derivative must reach this call on every rank.
        grads = [jnp.where(call.rank == call.root, grad, 0) for grad in grads]
    return [grad if ad.is_undefined_primal(x) else None for x, grad in zip(xs, grads)]


def _batch(
    xs: Sequence[Any], axes: Sequence[int | None], *, call: TracedCall
) -> tuple[Any, list[Any]]:
    """One call for the whole batch. The batch axis goes to the end that the call's own axis does
    not count from, so that this means the same for leaves with and without one."""
    with refusing(call.comm, call.function.name):
        if call.op == Adasum:
            raise TypeError("Adasum is not element-wise, so vmap cannot batch it: use jax.lax.map")
    chunks = call.cut or call.join
    goes_last = chunks is not None and chunks.axis >= 0
    targets = [None if at is None else x.ndim - 1 if goes_last else 0 for x, at in zip(xs, axes)]
    moved = [
        x if at is None or to is None else jnp.moveaxis(x, at, to)
        for x, at, to in zip(xs, axes, targets)
    ]
    return collective.bind(*moved, call=call), targets


collective = Primitive("ringcoll")
collective.multiple_results = True
collective.def_impl(run_eagerly)
collective.def_effectful_abstract_eval(_describe_results)
mlir.register_lowering(collective, lower, platform="cpu")
ad.primitive_jvps[collective] = _jvp
ad.primitive_transposes[collective] = _transpose
batching.primitive_batchers[collective] = _batch
