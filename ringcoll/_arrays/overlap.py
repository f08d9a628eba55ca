"""Which arrays share memory, in time that is about linear in their number."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ringcoll._arrays.elements import Array

_COMPARED_IN_PAIRS = 4


class View(NamedTuple):
    """Equal for the same elements in the same arrangement."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: object


def view_of(array: Array) -> View:
    strides = tuple([stride * (length > 1) for stride, length in zip(array.strides, array.shape)])
    return View(array.__array_interface__["data"][0], array.shape, strides, array.dtype)


def overlaps_itself(array: Array) -> bool:
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape)):
        if length > 1 and stride < reach:
            return bool(array.size)
        reach += stride * (length - 1)
    return False


class Use(NamedTuple):
    array: Array
    view: View
    written: bool
    owner: int  # uses with the same owner may overlap


def has_conflict(uses: Sequence[Use]) -> bool:
    """Whether a written array shares memory with one of another owner.

    Arrays are set apart by their ranges of addresses. Views of one matrix, such as its columns,
    have ranges that overlap, and are set apart by their addresses modulo a stride.
    """
    for cluster in _clusters([use for use in uses if use.array.size], partial(_reach, 0)):
        if not any(use.written for use in cluster):
            continue
        parts = _split_by_a_stride(cluster) if len(cluster) > _COMPARED_IN_PAIRS else None
        if any(map(has_conflict, parts)) if parts else any(_pairs_in_conflict(cluster)):
            return True
    return False


def may_overlap(arrays: Mapping[int, Array]) -> set[int]:
    """The keys of those that overlap themselves, or whose ranges of addresses meet."""
    uses = [Use(array, view_of(array), True, key) for key, array in arrays.items()]
    found = {use.owner for cluster in _clusters(uses, partial(_reach, 0)) for use in cluster}
    return found | {key for key, array in arrays.items() if overlaps_itself(array)}


def _pairs_in_conflict(uses: list[Use]) -> Iterator[bool]:
    for a, b in combinations(uses, 2):
        yield (a.written or b.written) and a.owner != b.owner and np.shares_memory(a.array, b.array)


def _split_by_a_stride(uses: list[Use]) -> list[list[Use]] | None:
    strides = {abs(stride) for use in uses for stride in use.view.strides} - {0}
    for period in sorted(strides, reverse=True):
        # Measured from the lowest address, no row of a matrix wraps round.
        origin = min(_reach(0, use)[0] for use in uses)

        def residues(use: Use, period: int = period, origin: int = origin) -> tuple[int, int]:
            start, end = _reach(period, use)
            low = (start - origin) % period
            return (low, low + end - start) if low + end - start <= period else (0, period)

        parts = _clusters(uses, residues)
        if all(len(part) < len(uses) for part in parts):
            return parts or [[]]
    return None


def _reach(period: int, use: Use) -> tuple[int, int]:
    """The range of its addresses, leaving out the axes that move by multiples of `period`."""
    start, shape, strides, _ = use.view
    end = start + use.array.itemsize
    for stride, length in zip(strides, shape):
        if not period or stride % period:
            start += min(stride, 0) * (length - 1)
            end += max(stride, 0) * (length - 1)
    return start, end


def _clusters(uses: list[Use], range_of: Callable[[Use], tuple[int, int]]) -> list[list[Use]]:
    """The groups of two or more whose ranges are joined by overlaps."""
    ranges = list(map(range_of, uses))
    clusters: list[list[Use]] = []
    reached = -1
    for index in sorted(range(len(uses)), key=ranges.__getitem__):
        start, end = ranges[index]
        if start >= reached:
            clusters.append([])
        clusters[-1].append(uses[index])
        reached = max(reached, end)
    return [cluster for cluster in clusters if len(cluster) > 1]
