"""Kernels reduce, convert and pack: in C where they can, else in NumPy, with the same bits."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ringcoll._elements import Array, Element
from ringcoll._kernels.extension import COPY, OP_CODES, TYPE_CODES, native
from ringcoll._kernels.numpy_work import NumpyProgram
from ringcoll._ops import Op, Product
from ringcoll._schedule import WINDOW, Schedule


class Work(Protocol):
    """A schedule bound to one call's inputs and outputs."""

    def pack(self, payload: memoryview, /) -> None:
        """Copy the whole input into a payload that rides along with agreement."""

    def fold(self, payloads: memoryview, stride: int, first_rank: int, /) -> None:
        """Compute the output from all ranks' payloads, which start with `first_rank`'s."""

    def apply(
        self, stage: int, segment: int, received: memoryview | None, outgoing: memoryview | None, /
    ) -> int:
        """Do one stage to one segment. Returns how many bytes of `outgoing` it fills."""

    def unpacked(self, stage: int, segment: int, /) -> memoryview | None:
        """The segment's memory, if it is in one piece: in the input if the stage receives
        nothing, else in the output."""


class Program(Protocol):
    """A schedule with its arithmetic chosen."""

    def bind(self, inputs: list[Array], outputs: list[Array], /) -> Work:
        """The arrays are C-contiguous, aligned and native-endian."""


def compile_program(
    schedule: Schedule, elements: Sequence[Element], op: Op | None, use_native: bool
) -> Program:
    if not (native and use_native and all(_has_loop(op, element) for element in set(elements))):
        return NumpyProgram(schedule, elements, op)
    return native.Program(
        schedule.packings,
        np.array([TYPE_CODES.get(element.name, 0) for element in elements], np.int64),
        schedule.regions,
        np.array(schedule.segments, np.int64),
        np.array(schedule.stages, np.int64),
        np.array(schedule.folds, np.int64),
        np.array(schedule.order, np.int64),
        schedule.segment_bytes,
        schedule.payload_bytes,
        WINDOW,
        OP_CODES.get(op, COPY) if op else COPY,
    )


def _has_loop(op: Op | None, element: Element) -> bool:
    if op is None:
        return True
    # Compilers fuse a complex product's multiply and add even when told not to.
    complex_product = op == Product and element.storage.kind == "c"
    return op in OP_CODES and element.name in TYPE_CODES and not complex_product
