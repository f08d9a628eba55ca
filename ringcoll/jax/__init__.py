"""Collectives on JAX arrays, eagerly and under jit, grad, vmap and control flow.

Import this before JAX computes anything: it turns off asynchronous dispatch on the CPU, which JAX
reads when it starts.
"""

from ringcoll.jax._api import (
    all_gather,
    all_to_all,
    allreduce,
    broadcast,
    grouped_all_gather,
    grouped_allreduce,
    grouped_broadcast,
    grouped_reduce_scatter,
    reduce_scatter,
)

__all__ = [
    "all_gather",
    "all_to_all",
    "allreduce",
    "broadcast",
    "grouped_all_gather",
    "grouped_allreduce",
    "grouped_broadcast",
    "grouped_reduce_scatter",
    "reduce_scatter",
]
