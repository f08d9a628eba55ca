"""Which overlaps between a call's inputs and outputs are allowed."""

import numpy as np

from ringcoll._arrays.elements import Array
from ringcoll._arrays.operands import Operand
from ringcoll._arrays.overlap import Use, has_conflict, view_of
from ringcoll._calls.describe import Description
from ringcoll._calls.shapes import ANY, Split
from ringcoll._kernels.work import TensorCuts


def needs_copies(
    call: Description, outputs: list[Operand], tensors: list[TensorCuts], rank: int
) -> tuple[set[int], set[int]]:
    """The inputs that must be read from a copy, and those that repeat an earlier one in place.

    An output may be exactly its own input, or the one may be this rank's chunk of the other.
    """
    copied: set[int] = set()
    pairs = [(source.array, output.array) for source, output in zip(call.inputs, outputs)]
    for index, (read, written) in enumerate(pairs):
        if read is not written and not (
            np.may_share_memory(read, written) and np.shares_memory(read, written)
        ):
            continue
        fits = read is written or _in_place(read, written, call.splits[index], tensors[index], rank)
        if not (fits or call.options.may_overlap):
            raise ValueError(
                "out partly overlaps x: it must be exactly its input or separate memory, "
                "or the one must be this rank's chunk of the other"
            )
        if not fits or (call.rules.cuts and call.rules.joins):  # which writes chunks not yet sent
            copied.add(index)
    if len(pairs) < 2:
        return copied, set()

    uses, seen, repeats = [], set(), set()
    for index, (read, written) in enumerate(pairs):
        target = view_of(written)
        source = target if outputs[index].value is call.inputs[index].value else view_of(read)
        if (source, target) in seen:
            repeats.add(index)
            continue
        seen.add((source, target))
        uses.append(Use(written, target, True, index))
        if source != target:
            uses.append(Use(read, source, False, index))
    if has_conflict(uses):
        raise ValueError(
            "out partly overlaps another tensor of the group: it must be exactly its input, "
            "or separate memory"
        )
    return copied | repeats, repeats


def _in_place(read: Array, written: Array, split: Split, tensor: TensorCuts, rank: int) -> bool:
    _, axis, lengths, joined = split
    if axis != ANY and joined == ANY:
        read = _chunk(read, axis, lengths, rank)
    elif joined != ANY and axis == ANY:
        read, written = np.atleast_1d(read), _chunk(written, joined, tensor.output[1], rank)
    elif axis != ANY and read.flags.c_contiguous and written.flags.c_contiguous:
        read, written = read.reshape(-1), written.reshape(-1)  # a transpose changes the shape
    return view_of(read) == view_of(written)


def _chunk(array: Array, axis: int, lengths: tuple[int, ...], rank: int) -> Array:
    start = sum(lengths[:rank])
    return array[(slice(None),) * axis + (slice(start, start + lengths[rank]),)]
