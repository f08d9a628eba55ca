"""Carries out a schedule's stages and folds in NumPy. csrc/work.c is its twin."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ringcoll._elements import Array, Element
from ringcoll._kernels.arithmetic import combine
from ringcoll._ops import Average, Op
from ringcoll._schedule import (
    FINISH,
    KEEP,
    NOBODY,
    READ,
    WIDE_IN,
    WIDE_OUT,
    Packing,
    Region,
    Schedule,
)


class _Rectangle(NamedTuple):
    """Whole rows of a region, or part of one row."""

    row: int
    column: int
    shape: tuple[int, int]

    def within(self, memory: Array, offset: int, stride: int) -> Array:
        size = memory.itemsize
        start = offset + self.row * stride + self.column
        return np.ndarray(self.shape, memory.dtype, memory, start * size, (stride * size, size))


def _rectangles(width: int, first: int, count: int) -> Iterator[_Rectangle]:
    while count:
        row, column = divmod(first, width)
        rows = 0 if column else count // width
        shape = (rows, width) if rows else (1, min(count, width - column))
        yield _Rectangle(row, column, shape)
        first += shape[0] * shape[1]
        count -= shape[0] * shape[1]


class NumpyProgram:
    def __init__(self, schedule: Schedule, elements: Sequence[Element], op: Op | None) -> None:
        self.schedule = schedule
        self.elements = elements
        self.op = op
        self.packings = [Packing(*row) for row in schedule.packings.tolist()]

    def bind(self, inputs: list[Array], outputs: list[Array]) -> "NumpyWork":
        return NumpyWork(self, inputs, outputs)

    def is_wide(self, tensor: int) -> bool:
        return self.packings[tensor].fused_itemsize > self.packings[tensor].itemsize

    def reduce(self, tensor: int, partial: Array, own: Array, finish: bool) -> Array:
        assert self.op is not None
        divisor = len(self.schedule.order) if finish and self.op == Average else 1
        stay_wide = self.is_wide(tensor) and not finish
        # The host program may have asked NumPy to raise on overflow, which would strand the ring.
        with np.errstate(all="ignore"):
            return combine(self.op, self.elements[tensor], partial, own, divisor, stay_wide)


@dataclass
class NumpyWork:
    program: NumpyProgram
    inputs: list[Array]
    outputs: list[Array]

    def pack(self, payload: memoryview) -> None:
        for array, packing in zip(self.inputs, self.program.packings):
            np.ndarray(array.shape, array.dtype, payload, packing.payload_offset)[...] = array

    def fold(self, payloads: memoryview, stride: int, first_rank: int) -> None:
        program, order = self.program, self.program.schedule.order
        for chunk, first, count in program.schedule.folds:
            ranks = [order[(first + hop) % len(order)] for hop in range(count)]
            starts = [(rank - first_rank) % len(order) * stride for rank in ranks]
            for region in map(Region._make, program.schedule.regions[chunk].tolist()):
                like = self.inputs[region.tensor]
                offset = program.packings[region.tensor].payload_offset
                inputs = [np.ndarray(like.size, like.dtype, payloads, at + offset) for at in starts]
                for rectangle in _rectangles(region.width, 0, region.length):
                    value, *rest = (self._read(each, region, rectangle) for each in inputs)
                    for hop, own in enumerate(rest, 1):
                        value = program.reduce(region.tensor, value, own, hop == len(rest))
                    self._keep(region, rectangle, value)

    def apply(
        self, stage: int, segment: int, received: memoryview | None, outgoing: memoryview | None
    ) -> int:
        program = self.program
        chunk, _, _, flags = program.schedule.stages[stage]
        taken = filled = 0
        for region, first, count in program.schedule.pieces(chunk, segment):
            tensor = region.tensor
            wide = program.is_wide(tensor)
            arriving = np.float32 if wide and flags & WIDE_IN else self.inputs[tensor].dtype
            for rectangle in _rectangles(region.width, first, count):
                if received is None:
                    value = self._read(self.inputs[tensor], region, rectangle)
                else:
                    value = np.ndarray(rectangle.shape, arriving, received, taken)
                    taken += value.nbytes
                    if flags & READ:
                        own = self._read(self.inputs[tensor], region, rectangle)
                        value = program.reduce(tensor, value, own, bool(flags & FINISH))
                assert (value.dtype != self.inputs[tensor].dtype) == bool(wide and flags & WIDE_OUT)
                if outgoing is not None:
                    np.ndarray(value.shape, value.dtype, outgoing, filled)[...] = value
                filled += value.nbytes
                if flags & KEEP:
                    self._keep(region, rectangle, value)
        return filled

    def unpacked(self, stage: int, segment: int) -> memoryview | None:
        schedule = self.program.schedule
        chunk, source, _, _ = schedule.stages[stage]
        (region, first, count), *more = schedule.pieces(chunk, segment)
        row, column = divmod(first, region.width)
        if more or column + count > region.width:
            return None
        arrays, start = self.inputs, region.input_offset + row * region.input_stride
        if source != NOBODY:
            arrays, start = self.outputs, region.output_offset + row * region.output_stride
        return arrays[region.tensor].reshape(-1)[start + column :][:count].view(np.uint8).data

    @staticmethod
    def _read(memory: Array, region: Region, rectangle: _Rectangle) -> Array:
        return rectangle.within(memory, region.input_offset, region.input_stride)

    def _keep(self, region: Region, rectangle: _Rectangle, value: Array) -> None:
        output = self.outputs[region.tensor]
        rectangle.within(output, region.output_offset, region.output_stride)[...] = value
