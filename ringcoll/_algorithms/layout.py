"""A layout: where each chunk lies in the caller's arrays, and in the fused buffer.

A group's fused buffer is chunk 0 of every tensor, then chunk 1 of every tensor, and so on, so
fusing changes no element's order of summation. It never exists whole, only a segment at a time.
csrc/layout.c is the twin of `Fusion`.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]

# (rows, lengths, unit): an array seen as [rows, sum(lengths), unit], with a chunk for each length.
# With only one length, every chunk number means the whole array.
Cut = tuple[int, tuple[int, ...], int]


def balanced(length: int, ranks: int) -> tuple[int, ...]:
    """As numpy.array_split cuts."""
    share, extra = divmod(length, ranks)
    return (share + 1,) * extra + (share,) * (ranks - extra)


def whole(shape: Shape) -> Cut:
    return 1, (prod(shape),), 1


def flattened(shape: Shape, ranks: int) -> Cut:
    return 1, balanced(prod(shape), ranks), 1


def along(shape: Shape, axis: int, lengths: tuple[int, ...]) -> Cut:
    return prod(shape[:axis]), lengths, prod(shape[axis + 1 :])


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class Piece(NamedTuple):
    """Elements of one tensor's part of a chunk."""

    tensor: int
    first: int
    length: int


def aligned(offset: int, itemsize: int) -> int:
    return offset + -offset % (itemsize & -itemsize)


class Fusion:
    """The fused chunks of a group's inputs, or of its outputs. `room` is the bytes that each
    tensor's elements take there, which for half precision is enough for float32."""

    def __init__(self, cuts: Sequence[Cut], room: Sequence[int]) -> None:
        self.cuts, self._room = cuts, room
        self.chunks = len(cuts[0][1]) if cuts else 1
        self._starts = [[0, *accumulate(lengths)] for _, lengths, _ in cuts]
        self._ends = [self.ends(chunk, room) for chunk in range(self.chunks)]

    def count(self, tensor: int, chunk: int) -> int:
        rows, lengths, unit = self.cuts[tensor]
        return rows * lengths[chunk % self.chunks] * unit

    def columns(self, tensor: int, chunk: int) -> slice:
        """Where the chunk lies in each row."""
        starts, unit, chunk = self._starts[tensor], self.cuts[tensor][2], chunk % self.chunks
        return slice(starts[chunk] * unit, starts[chunk + 1] * unit)

    def ends(self, chunk: int, itemsizes: Sequence[int]) -> list[int]:
        """0, and then the byte at which each tensor's part of the chunk ends."""
        ends = [0]
        for tensor, size in enumerate(itemsizes):
            count = self.count(tensor, chunk)
            ends.append(aligned(ends[-1], size) + count * size if count else ends[-1])
        return ends

    def chunk_bytes(self, chunk: int) -> int:
        return self._ends[chunk % self.chunks][-1]

    def pieces(self, chunk: int, low: int, high: int) -> Iterator[Piece]:
        """What lies between these bytes of the fused chunk."""
        ends = self._ends[chunk % self.chunks]
        for tensor in range(bisect_right(ends, low) - 1, len(self.cuts)):
            size, end = self._room[tensor], ends[tensor + 1]
            start = end - self.count(tensor, chunk) * size
            if start >= high:
                return
            first = max(low - start, 0) // size
            if length := (min(high, end) - start) // size - first:
                yield Piece(tensor, first, length)
