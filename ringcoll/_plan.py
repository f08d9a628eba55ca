"""Plans: who sends, reduces and keeps what. Pure data, checked without a network.

A chunk is one rank's share of every tensor in a group, fused into one run of bytes. A segment is
the piece of a chunk in one message.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ringcoll._elements import Array
from ringcoll._schedule import (
    FINISH,
    KEEP,
    NOBODY,
    READ,
    WIDE_IN,
    WIDE_OUT,
    Fold,
    Schedule,
    Stage,
)


class Seat(NamedTuple):
    """One rank's place in a ring, and what the ring's link can carry."""

    rank: int
    order: tuple[int, ...]  # the rank at each position
    segment_bytes: int
    ride_bytes: int  # the largest payload that rides along with agreement

    def outwards(self) -> tuple[int, ...]:
        """All ranks, starting here and going right. Index -k is k places to the left."""
        here = self.order.index(self.rank)
        return self.order[here:] + self.order[:here]


class Cut(NamedTuple):
    """A group's tensors, each seen as (outer, length, inner) and cut along the middle axis."""

    itemsize: Array  # [tensor]
    fused_itemsize: Array  # [tensor]; larger where partial results travel as float32
    outer: Array  # [tensor]
    inner: Array  # [tensor]
    lengths: Array  # [chunk, tensor]


class _Place(NamedTuple):
    """Where each region starts in its tensor and how far apart its rows are, in elements."""

    offset: Array
    stride: Array


def balanced(lengths: Sequence[int] | Array, ranks: int) -> Array:
    """[chunk, tensor]: each length cut as numpy.array_split cuts it."""
    share, extra = np.divmod(np.asarray(lengths, np.int64), ranks)
    return np.asarray(share + (np.arange(ranks)[:, None] < extra))


def _reduce_scatter_stages(seat: Seat) -> list[Stage]:
    """Chunk c starts to the right of rank c and gains one contribution at each stop."""
    ring = seat.outwards()
    last = len(ring) - 1
    stages = []
    for hop in range(len(ring)):
        flags = READ
        # The first hop carries plain input, which loses nothing by staying narrow.
        flags |= WIDE_IN if hop > 1 else 0
        flags |= WIDE_OUT if 0 < hop < last else 0
        flags |= KEEP | FINISH if hop == last else 0
        stages.append(_relay(ring, ring[last - hop], hop, flags))
    return stages


def _all_gather_stages(seat: Seat) -> list[Stage]:
    """Chunk c starts at rank c and is kept at each stop."""
    ring = seat.outwards()
    return [_relay(ring, ring[-hop], hop, KEEP if hop else READ | KEEP) for hop in range(len(ring))]


def _relay(ring: tuple[int, ...], chunk: int, hop: int, flags: int) -> Stage:
    """This rank as stop number `hop` on a chunk's way round the ring."""
    source = ring[-1] if hop else NOBODY
    target = ring[1] if hop < len(ring) - 1 else NOBODY
    return Stage(chunk, source, target, flags)


def _reduced(seat: Seat, position: int) -> Fold:
    return Fold(seat.order[position], position + 1, len(seat.order))


def reduce_scatter(seat: Seat, cut: Cut) -> Schedule:
    schedule = _tables(seat, cut, _in_whole(cut), _alone(cut), cut.lengths.sum(axis=0))
    folds = [_reduced(seat, seat.order.index(seat.rank))]
    return _by_size(seat, schedule, _reduce_scatter_stages(seat), folds)


def all_gather(seat: Seat, cut: Cut) -> Schedule:
    schedule = _tables(seat, cut, _alone(cut), _in_whole(cut), cut.lengths[seat.rank])
    folds = [Fold(rank, position, 1) for position, rank in enumerate(seat.order)]
    return _by_size(seat, schedule, _all_gather_stages(seat), folds if _uniform(cut) else [])


def allreduce(seat: Seat, cut: Cut) -> Schedule:
    *scatter, finish = _reduce_scatter_stages(seat)
    start, *gather = _all_gather_stages(seat)
    # The phases meet in one stage, so a finished segment leaves while it is still in cache.
    stages = [*scatter, finish._replace(target=start.target), *gather]
    folds = [_reduced(seat, position) for position in range(len(seat.order))]
    return _by_size(seat, _whole_to_whole(seat, cut), stages, folds)


def all_gather_in_place(seat: Seat, cut: Cut) -> Schedule:
    """Complete tensors of which each rank has filled in its own chunk."""
    return replace(_whole_to_whole(seat, cut), stages=tuple(_all_gather_stages(seat)))


def broadcast(seat: Seat, cut: Cut, root: int) -> Schedule:
    """The all-gather of a single chunk, which the root holds."""
    stages = [stage._replace(chunk=0) for stage in _all_gather_stages(seat) if stage.chunk == root]
    folds = [Fold(0, seat.order.index(root), 1)]
    return _by_size(seat, _whole_to_whole(seat, cut), stages, folds)


def all_to_all(seat: Seat, sent: Cut, received: Cut) -> Schedule:
    schedule = _exchange(seat, sent, received, _in_whole(received))
    own = Stage(len(seat.order) + seat.rank, NOBODY, NOBODY, READ | KEEP)
    return replace(schedule, stages=(own, *schedule.stages))


def collect_chunks(seat: Seat, cut: Cut) -> Schedule:
    """Bring each rank its chunk of every other rank's tensors, stacked in rank order."""
    ranks = np.arange(len(seat.order))[:, None]
    received = cut._replace(lengths=np.broadcast_to(cut.lengths[seat.rank], cut.lengths.shape))
    width = received.lengths * cut.inner
    stacked = _Place((ranks - (ranks > seat.rank)) * width * cut.outer, width)
    return _exchange(seat, cut, received, stacked)


def _exchange(seat: Seat, sent: Cut, received: Cut, destination: _Place) -> Schedule:
    """Chunk r goes straight to rank r, and chunk N + r comes from it."""
    ring = seat.outwards()
    origin = _in_whole(sent)
    own = _Place(*(np.broadcast_to(column[seat.rank], column.shape) for column in origin))
    schedule = _tables(
        seat,
        sent._replace(lengths=np.concatenate([sent.lengths, received.lengths])),
        _Place(*map(np.concatenate, zip(origin, own))),
        _Place(*map(np.concatenate, zip(origin, destination))),
        sent.lengths.sum(axis=0),
    )
    stages = []
    for distance in range(1, len(ring)):
        target, source = ring[distance], ring[-distance]
        stages.append(Stage(target, NOBODY, target, READ))
        stages.append(Stage(len(ring) + source, source, NOBODY, KEEP))
    return replace(schedule, stages=tuple(stages))


def _uniform(cut: Cut) -> bool:
    return bool((cut.lengths == cut.lengths[0]).all())


def _by_size(seat: Seat, schedule: Schedule, stages: list[Stage], folds: list[Fold]) -> Schedule:
    payload_bytes = int(schedule.packings[:, -1].sum())
    if folds and payload_bytes <= seat.ride_bytes:
        return replace(schedule, folds=tuple(folds), payload_bytes=payload_bytes)
    return replace(schedule, stages=tuple(stages))


def _in_whole(cut: Cut) -> _Place:
    widths = cut.lengths * cut.inner
    return _Place(widths.cumsum(axis=0) - widths, np.broadcast_to(widths.sum(axis=0), widths.shape))


def _alone(cut: Cut) -> _Place:
    return _Place(np.zeros_like(cut.lengths), cut.lengths * cut.inner)


def _whole_to_whole(seat: Seat, cut: Cut) -> Schedule:
    whole = _in_whole(cut)
    return _tables(seat, cut, whole, whole, cut.lengths.sum(axis=0))


def _tables(seat: Seat, cut: Cut, source: _Place, output: _Place, input_length: Array) -> Schedule:
    # Largest elements first: everything is then aligned without padding, wide or narrow.
    fused = np.lexsort((-cut.itemsize, -cut.fused_itemsize))
    width = cut.lengths * cut.inner
    length = width * cut.outer
    tensor = np.broadcast_to(np.arange(len(fused)), length.shape)
    end = np.empty_like(length)
    end[:, fused] = (length * cut.fused_itemsize)[:, fused].cumsum(axis=1)
    regions = np.stack([tensor, end, length, width, *source, *output], axis=-1)[:, fused]

    input_bytes = cut.outer * input_length * cut.inner * cut.itemsize
    payload_offset = np.empty_like(input_bytes)
    payload_offset[fused] = input_bytes[fused].cumsum() - input_bytes[fused]
    packings = np.stack([cut.itemsize, cut.fused_itemsize, payload_offset, input_bytes], axis=-1)

    largest = int(cut.fused_itemsize.max(initial=1))
    segment_bytes = max(seat.segment_bytes // largest, 1) * largest
    return Schedule(seat.order, packings, np.ascontiguousarray(regions), segment_bytes)
