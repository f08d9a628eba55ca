"""Which overlaps between a call's inputs and outputs are allowed."""

from collections.abc import Collection

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._arrays.elements import Array
from ringcoll._arrays.operands import Operand
from ringcoll._arrays.overlap import Use, has_conflict, view_of
from ringcoll._calls.call import Call
from ringcoll._calls.shapes import ANY, Spec
from ringcoll._kernels.work import Tensor


def needs_copies(
    call: Call, outputs: list[Operand], tensors: list[Tensor], rank: int
) -> tuple[Collection[int], Collection[int]]:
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
        if read is not written and not _in_place(
            read, written, call.specs[index], tensors[index], rank
        ):
            raise ValueError(
                "out partly overlaps x: it must be exactly its input or separate memory, "
                "or the one must be this rank's chunk of the other"
            )
        if call.options.collective is Collective.ALL_TO_ALL:  # it writes chunks not yet sent
            copied.add(index)
    if len(pairs) < 2:
        return copied, ()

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


def _in_place(read: Array, written: Array, spec: Spec, tensor: Tensor, rank: int) -> bool:
    _, axis, lengths, joined = spec
    if axis != ANY and joined == ANY:
        read = _chunk(read, axis, lengths, rank)
    elif joined != ANY and axis == ANY:
        read, written = np.atleast_1d(read), _chunk(written, joined, tensor[2][1], rank)
    elif axis != ANY and read.flags.c_contiguous and written.flags.c_contiguous:
        read, written = read.reshape(-1), written.reshape(-1)  # a transpose changes the shape
    return view_of(read) == view_of(written)


def _chunk(array: Array, axis: int, lengths: tuple[int, ...], rank: int) -> Array:
    start = sum(lengths[:rank])
    return array[(slice(None),) * axis + (slice(start, start + lengths[rank]),)]
