"""The contiguous memory that a call's kernels read and write."""

from typing import Any, NamedTuple

import numpy as np

from ringcoll._collectives.arguments import Call
from ringcoll._collectives.tensors import (
    PYTHON_SCALARS,
    Operand,
    is_tensor,
    mark_written,
    new_output,
)
from ringcoll._elements import Array


class Buffers:
    """Views of the caller's memory where it is plain, and copies where it is not."""

    def __init__(self, call: Call, shapes: list[tuple[int, ...]]) -> None:
        self._call = call
        repeats: set[int] = set()
        if call.outputs is None:
            self._targets = [new_output(*pair) for pair in zip(call.inputs, shapes)]
        else:
            self._targets = call.outputs
            _check_shapes(call.outputs, shapes)
            repeats = _check_overlap(call.inputs, call.outputs)
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []
        self._staged: list[tuple[Array, Array]] = []
        for index, (source, target) in enumerate(zip(call.inputs, self._targets)):
            # Another rank may pass two different tensors where this one repeats, so a repeat
            # still takes part: from a copy, whose result is dropped.
            repeat = index in repeats
            read, written, storage = source.array, target.array, source.element.storage
            if repeat or not _is_plain(read):
                read = np.array(read, storage, order="C")
            if repeat or not _is_plain(written):
                # Only these two read each element before they write it.
                in_place = call.description.kind in ("allreduce", "broadcast")
                reuse = in_place and read is not source.array
                written = read if reuse else np.empty(written.shape, storage)
                if not repeat:
                    self._staged.append((target.array, written))
            self.inputs.append(read)
            self.outputs.append(written)

    def deliver(self) -> list[Any]:
        for target, written in self._staged:
            target[...] = written
        if self._call.outputs is not None:
            for output in self._targets:
                if is_tensor(output.value):
                    mark_written(output.value)
            return [target.value for target in self._targets]
        return [
            target.array.item()
            if type(source.value) in PYTHON_SCALARS and not target.array.ndim
            else target.value
            for source, target in zip(self._call.inputs, self._targets)
        ]


def _is_plain(array: Array) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def _check_shapes(outputs: list[Operand], shapes: list[tuple[int, ...]]) -> None:
    for index, (output, shape) in enumerate(zip(outputs, shapes)):
        if output.array.shape != shape:
            which = "out" if len(outputs) == 1 else f"out[{index}]"
            raise ValueError(f"{which} has shape {output.array.shape}, but the result has {shape}")


class _Span(NamedTuple):
    start: int
    end: int
    view: tuple[Any, ...]  # equal for the same elements in the same arrangement
    array: Array


def _span(operand: Operand) -> _Span:
    array = operand.array
    address = array.__array_interface__["data"][0]
    reaches = [stride * (length - 1) for stride, length in zip(array.strides, array.shape)]
    start = address + sum(reach for reach in reaches if reach < 0)
    end = address + sum(reach for reach in reaches if reach > 0) + array.itemsize
    return _Span(start, end, (address, array.shape, array.dtype, *reaches), array)


def _check_overlap(inputs: list[Operand], outputs: list[Operand]) -> set[int]:
    """Refuse an output that shares memory with anything but exactly its own input.

    Returns the positions that repeat an earlier (input, output) pair.
    """
    spans: list[tuple[_Span, bool]] = []
    seen, repeats = set(), set()
    for index, (source, target) in enumerate(zip(inputs, outputs)):
        read = _span(source)
        written = read if target.value is source.value else _span(target)
        if (read.view, written.view) in seen:
            repeats.add(index)
            continue
        seen.add((read.view, written.view))
        spans.append((written, True))
        if read.view != written.view:
            spans.append((read, False))

    reaching: list[tuple[_Span, bool]] = []
    for span, is_output in sorted(spans, key=lambda entry: entry[0].start):
        reaching = [entry for entry in reaching if entry[0].end > span.start]
        for other, other_is_output in reaching:
            if (is_output or other_is_output) and np.shares_memory(span.array, other.array):
                what = "another tensor of the group" if len(inputs) > 1 else "x"
                raise ValueError(
                    f"out partly overlaps {what}: it must be exactly its input, or separate memory"
                )
        reaching.append((span, is_output))
    return repeats
