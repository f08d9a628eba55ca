"""The tables that a plan is written in, as links and kernels read them.

csrc/work.h declares the same columns and flags.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ringcoll._elements import Array

NOBODY = -1

# What a stage does to a segment, besides receiving and sending it.
READ = 1  # take this rank's input, reduced into what was received, if anything was
KEEP = 2  # store the value in this rank's output
FINISH = 4  # this is the last contribution, so Average divides
WIDE_IN = 8  # half-precision values arrive as float32
WIDE_OUT = 16  # and leave as float32

# Segments that go through the stages side by side, so that one is reduced while another travels.
WINDOW = 2


class Stage(NamedTuple):
    """What one rank does with each segment of one chunk."""

    chunk: int
    source: int
    target: int
    flags: int


class Fold(NamedTuple):
    """A chunk reduced locally from the inputs of `ranks` ranks, from ring position `first` on."""

    chunk: int
    first: int
    ranks: int


class Region(NamedTuple):
    """One tensor's part of one chunk: `length` elements, in rows of `width`."""

    tensor: int
    end: int  # the byte at which it ends in the fused chunk
    length: int
    width: int
    input_offset: int
    input_stride: int
    output_offset: int
    output_stride: int


class Packing(NamedTuple):
    """One tensor's element sizes, and its input's place in a payload that rides along."""

    itemsize: int
    fused_itemsize: int
    payload_offset: int
    input_bytes: int


@dataclass(frozen=True, eq=False)
class Schedule:
    """One rank's part in one collective. Its size does not depend on the data's.

    A schedule has `folds`, when the payload rides along with agreement, or else `stages`.
    """

    order: tuple[int, ...]  # the rank at each position of the ring
    packings: Array  # [tensor] -> Packing
    regions: Array  # [chunk, place in the fused chunk] -> Region
    segment_bytes: int
    stages: tuple[Stage, ...] = ()
    folds: tuple[Fold, ...] = ()
    payload_bytes: int = 0

    @cached_property
    def segments(self) -> list[int]:
        """How many segments each chunk has."""
        ends = self.regions[:, :, Region._fields.index("end")].max(axis=1, initial=0)
        return list(map(int, -(-ends // self.segment_bytes)))

    def moves(self) -> Iterator[tuple[int, Stage, int]]:
        """Each (stage index, stage, segment), in the order that every rank follows."""
        segments = self.segments
        for first in range(0, max(segments), WINDOW):
            for index, stage in enumerate(self.stages):
                for segment in range(first, min(first + WINDOW, segments[stage.chunk])):
                    yield index, stage, segment

    def pieces(self, chunk: int, segment: int) -> Iterator[tuple[Region, int, int]]:
        """Each (region, first element, element count) that a segment covers, in wire order."""
        low, high = segment * self.segment_bytes, (segment + 1) * self.segment_bytes
        regions = self.regions[chunk]
        for row in regions[regions[:, Region._fields.index("end")].searchsorted(low, "right") :]:
            region = Region(*row.tolist())
            size = Packing(*self.packings[region.tensor].tolist()).fused_itemsize
            start = region.end - region.length * size
            if start >= high:
                return
            if region.length:
                first = max(low - start, 0) // size
                yield region, first, (min(high, region.end) - start) // size - first
