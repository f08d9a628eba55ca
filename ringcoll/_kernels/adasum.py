"""Adasum's arithmetic on one chunk of one tensor. csrc/py_adasum.c must give the same bits.

The leaves are the ranks' chunks. A node of the pairing tree is never stored: it is worked out
again from the leaves, a block at a time, so that it is neither rounded nor given memory.
`weights[i]` are the two coefficients of the node whose right half starts at leaf i.
"""

import numpy as np

from ringcoll._arrays.elements import Array, Element
from ringcoll._extension import native
from ringcoll._kernels.arithmetic import clear_padding, narrow, widen
from ringcoll._kernels.kernel import TYPE_CODES

_BLOCK = 1 << 15
_LANES = 16  # running sums per dot product, as in C


class Tree:
    def __init__(self, leaves: list[Array], element: Element, use_native: bool) -> None:
        self._leaves = [_as_reals(leaf) for leaf in leaves]
        self._element = element
        self._code = TYPE_CODES.get(element.name) if native and use_native else None
        self.weights = np.ones((len(leaves), 2))

    def dots(self, first: int, span: int) -> tuple[float, ...]:
        """a.b, a.a and b.b for the neighbouring nodes of `span` leaves that start at `first`."""
        if self._code is not None:
            return native.adasum_dots(self._leaves, self._code, self.weights, first, span)
        sums = np.zeros((3, _LANES))
        for block in self._blocks():
            a = self._node(first, span, block).astype(np.float64)
            b = self._node(first + span, span, block).astype(np.float64)
            for row, products in enumerate((a * b, a * a, b * b)):
                padded = np.concatenate([sums[row], products, np.zeros(-len(a) % _LANES)])
                sums[row] = np.add.reduce(padded.reshape(-1, _LANES), axis=0)
        return tuple(sums.cumsum(axis=1)[:, -1])

    def write_root(self, output: Array) -> None:
        output = _as_reals(output)
        span = 1 << (len(self._leaves) - 1).bit_length()
        if self._code is not None:
            native.adasum_root(self._leaves, self._code, self.weights, span, output)
            return
        for block in self._blocks():
            root = self._node(0, span, block)
            half = self._element.is_half
            output[block] = narrow(root.astype(np.float32), self._element) if half else root
        clear_padding(output)

    def _blocks(self) -> list[slice]:
        return [slice(at, at + _BLOCK) for at in range(0, len(self._leaves[0]), _BLOCK)]

    def _node(self, first: int, span: int, block: slice) -> Array:
        if span == 1:
            leaf = self._leaves[first][block]
            leaf = widen(leaf) if self._element.is_half else leaf
            return leaf.astype(np.promote_types(leaf.dtype, np.float64))
        middle = first + span // 2
        left = self._node(first, span // 2, block)
        if middle >= len(self._leaves):
            return left
        left_weight, right_weight = self.weights[middle]
        return np.asarray(left_weight * left + right_weight * self._node(middle, span // 2, block))


def _as_reals(values: Array) -> Array:
    return values.reshape(-1).view(values.real.dtype)
