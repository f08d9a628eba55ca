"""From a call's description to its schedule and the shapes of its results."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ringcoll import _plan
from ringcoll._collectives.arguments import Description, TensorSpec
from ringcoll._elements import Array, Element
from ringcoll._ops import Adasum, Max, Min
from ringcoll._plan import Cut, Seat
from ringcoll._schedule import Schedule

# [rank][tensor]: how much each rank adds to this rank's result, along the axis.
Lengths = tuple[tuple[int, ...], ...]


class Plan(NamedTuple):
    schedule: Schedule
    shapes: list[tuple[int, ...]]
    cut: Cut


def is_adasum(description: Description, seat: Seat) -> bool:
    return description.op == Adasum.name and len(seat.order) > 1


def contributed_lengths(descriptions: Sequence[Description], rank: int) -> Lengths:
    """For an all-gather or all-to-all that each rank has described."""
    ranks = len(descriptions)
    if descriptions[0].kind == "all_gather":
        return tuple(tuple(_length(spec) for spec in each.tensors) for each in descriptions)
    return tuple(tuple(_chunk_lengths(each.tensors, ranks)[rank].tolist()) for each in descriptions)


def make_plan(
    description: Description, elements: Sequence[Element], seat: Seat, lengths: Lengths | None
) -> Plan:
    """Without `lengths`, every rank is taken to have made this very call."""
    kind, specs, ranks = description.kind, description.tensors, len(seat.order)
    cut = _cut(description, elements, seat)
    shapes = [spec.shape for spec in specs]
    if kind in ("all_gather", "all_to_all"):
        own = cut.lengths.sum(axis=0) if kind == "all_gather" else cut.lengths[seat.rank]
        arriving = cut._replace(lengths=np.array(lengths or [own] * ranks, np.int64))
        shapes = _resized(specs, arriving.lengths.sum(axis=0))
        if kind == "all_gather":
            return Plan(_plan.all_gather(seat, arriving), shapes, cut)
        return Plan(_plan.all_to_all(seat, cut, arriving), shapes, cut)
    if description.root is not None:
        whole = cut._replace(lengths=cut.lengths.sum(axis=0, keepdims=True))
        return Plan(_plan.broadcast(seat, whole, description.root), shapes, cut)
    build = _plan.allreduce
    if kind == "reduce_scatter":
        build, shapes = _plan.reduce_scatter, _resized(specs, cut.lengths[seat.rank])
    if is_adasum(description, seat):
        build = _plan.collect_chunks
    return Plan(build(seat, cut), shapes, cut)


def _cut(description: Description, elements: Sequence[Element], seat: Seat) -> Cut:
    specs, ranks = description.tensors, len(seat.order)
    # Two ranks send no partial result, Min and Max never round, and Adasum sends only inputs.
    wide = (
        description.wide and ranks > 2 and description.op not in (Min.name, Max.name, Adasum.name)
    )
    columns = (
        [element.storage.itemsize for element in elements],
        [4 if wide and element.is_half else element.storage.itemsize for element in elements],
        [1 if spec.axis is None else math.prod(spec.shape[: spec.axis]) for spec in specs],
        [1 if spec.axis is None else math.prod(spec.shape[spec.axis + 1 :]) for spec in specs],
    )
    itemsize, fused_itemsize, outer, inner = np.array(columns, np.int64)
    return Cut(itemsize, fused_itemsize, outer, inner, _chunk_lengths(specs, ranks))


def _length(spec: TensorSpec) -> int:
    return math.prod(spec.shape) if spec.axis is None else spec.shape[spec.axis]


def _chunk_lengths(specs: Sequence[TensorSpec], ranks: int) -> Array:
    lengths = _plan.balanced([_length(spec) for spec in specs], ranks)
    for tensor, spec in enumerate(specs):
        if spec.sizes:
            lengths[:, tensor] = spec.sizes
    return lengths


def _resized(specs: Sequence[TensorSpec], lengths: Array) -> list[tuple[int, ...]]:
    return [
        tuple(length if axis == spec.axis else n for axis, n in enumerate(spec.shape))
        for spec, length in zip(specs, lengths.tolist())
    ]
