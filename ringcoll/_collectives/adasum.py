"""Adasum: each rank combines its own chunk of every rank's tensors.

The chunks are exchanged directly, the ranks' partial dot products are summed once for each level
of the pairing tree, and the ring all-gather finishes an allreduce.
"""

from collections.abc import Callable

import numpy as np

from ringcoll._collectives.buffers import Buffers
from ringcoll._elements import Array, Element
from ringcoll._kernels.adasum import Tree
from ringcoll._plan import Cut

# Below this squared norm a tensor counts as zero, and its coefficient is 1.
_SMALLEST_SQUARED_NORM = 1.5e-154


class Adasum:
    """`collected` is to receive the other ranks' chunks; `combine` then writes this rank's."""

    def __init__(
        self, buffers: Buffers, elements: list[Element], cut: Cut, rank: int, use_native: bool
    ) -> None:
        self._ranks = len(cut.lengths)
        self.collected: list[Array] = []
        self._trees: list[Tree] = []
        self._results: list[Array] = []
        for tensor, element in enumerate(elements):
            source, target = buffers.inputs[tensor], buffers.outputs[tensor]
            own = np.ascontiguousarray(_chunk(source, cut, tensor, rank))
            others = np.empty((self._ranks - 1, own.size), own.dtype)
            self.collected.append(others)
            self._trees.append(Tree([*others[:rank], own, *others[rank:]], element, use_native))
            self._results.append(
                target if target.size == own.size else _chunk(target, cut, tensor, rank)
            )

    def combine(self, sum_over_ranks: Callable[[list[Array]], list[Array]]) -> None:
        span = 1
        with np.errstate(all="ignore"):
            while span < self._ranks:
                firsts = range(0, self._ranks - span, 2 * span)
                dots = [np.array([tree.dots(at, span) for at in firsts]) for tree in self._trees]
                for tree, totals in zip(self._trees, sum_over_ranks(dots)):
                    dot, norms = totals[:, :1], totals[:, 1:]
                    weights = np.where(norms < _SMALLEST_SQUARED_NORM, 1, 1 - dot / norms / 2)
                    tree.weights[span :: 2 * span] = weights
                span *= 2
            for tree, result in zip(self._trees, self._results):
                tree.write_root(result)


def _chunk(array: Array, cut: Cut, tensor: int, rank: int) -> Array:
    lengths = cut.lengths[:, tensor]
    start = lengths[:rank].sum()
    whole = array.reshape(cut.outer[tensor], lengths.sum(), cut.inner[tensor])
    return whole[:, start : start + lengths[rank]]
