"""Adasum: each rank combines its own chunk of every rank's tensors.

The chunks are exchanged directly, the ranks' partial dot products are summed once for each level
of the pairing tree, and an all-gather or a gather brings the combined chunks together.
"""

from collections.abc import Callable

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._algorithms.layout import Cut, along, balanced, whole
from ringcoll._arrays.elements import Array, element_of
from ringcoll._calls.buffers import Buffers
from ringcoll._calls.call import Call
from ringcoll._calls.planning import Planner
from ringcoll._kernels.adasum import Tree
from ringcoll._kernels.kernel import kernel_for
from ringcoll._kernels.work import Tensor, Work
from ringcoll._ops import Sum

# Below this squared norm a tensor counts as zero, and its coefficient is 1.
_SMALLEST_SQUARED_NORM = 1.5e-154
_DOUBLE = kernel_for(element_of(np.dtype(float)), Sum, wide=False)


class Adasum:
    """`collecting` brings this rank the others' chunks, and `finish` does the rest."""

    def __init__(
        self, call: Call, tensors: list[Tensor], buffers: Buffers, planner: Planner, name: int
    ) -> None:
        self._call, self._tensors, self._planner = call, tensors, planner
        self._outputs = buffers.outputs
        rank, ranks = planner.rank, planner.ranks
        self._trees: list[Tree] = []
        self._results: list[Array] = []
        stacked, collected = [], []
        for (kernel, cut, target), x, out in zip(tensors, buffers.inputs, buffers.outputs):
            storage = kernel.element.storage
            own = np.ascontiguousarray(_chunk(x.view(storage), cut, rank))
            others = np.empty((ranks - 1, own.size), storage)
            lengths = tuple(0 if each == rank else own.size for each in range(ranks))
            stacked.append((kernel, cut, (1, lengths, 1)))
            collected.append(others)
            leaves = [*others[:rank], own, *others[rank:]]
            self._trees.append(Tree(leaves, kernel.element, planner.use_native))
            kept = np.empty_like(own) if out is None else _chunk(out.view(storage), target, rank)
            self._results.append(kept)
        plan = planner.plan_within_call(Collective.COLLECT, stacked, digest=call.digest())
        self.collecting = planner.bind(plan, buffers.inputs, collected, name)

    def finish(self, run: Callable[[Work], None]) -> None:
        ranks, span = self._planner.ranks, 1
        with np.errstate(all="ignore"):
            while span < ranks:
                firsts = range(0, ranks - span, 2 * span)
                dots = [np.array([tree.dots(at, span) for at in firsts]) for tree in self._trees]
                run(self._summing(dots))
                for tree, totals in zip(self._trees, dots):
                    dot, norms = totals[:, :1], totals[:, 1:]
                    weights = np.where(norms < _SMALLEST_SQUARED_NORM, 1, 1 - dot / norms / 2)
                    tree.weights[span :: 2 * span] = weights
                span *= 2
            for tree, result in zip(self._trees, self._results):
                tree.write_root(result)
        options = self._call.options
        if options.collective is not Collective.REDUCE_SCATTER:
            collective = Collective.ALL_GATHER if options.root is None else Collective.GATHER
            tensors = [
                (kernel, whole(result.shape), cut)
                for (kernel, _, cut), result in zip(self._tensors, self._results)
            ]
            plan = self._planner.plan_within_call(collective, tensors, root=options.root or 0)
            run(self._planner.bind(plan, self._results, self._outputs))

    def _summing(self, arrays: list[Array]) -> Work:
        """Cut between rows, so that equal values within a row give equal sums."""
        cuts = [along(x.shape, 0, balanced(len(x), self._planner.ranks)) for x in arrays]
        tensors = [(_DOUBLE, cut, cut) for cut in cuts]
        plan = self._planner.plan_within_call(Collective.ALLREDUCE, tensors, Sum)
        return self._planner.bind(plan, arrays, arrays)


def _chunk(array: Array, cut: Cut, rank: int) -> Array:
    rows, lengths, unit = cut
    index = rank % len(lengths)
    start = sum(lengths[:index])
    return array.reshape(rows, sum(lengths), unit)[:, start : start + lengths[index]]
