"""What a value carries besides its numbers: labels, a unit or a mask.

Libraries are recognised by their attributes, so that none has to be imported.
"""

import hashlib
from array import array
from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from ringcoll._arrays.containers import deeper
from ringcoll._arrays.recording import refuse_recording

_LABELS_SHOWN = 4
_LABELS_AT_ONCE = 1 << 14  # as Python's objects, they take ten times their array's memory


class Meaning(NamedTuple):
    """As text, for the ranks to compare. An axis whose labels only count from 0 has None."""

    unit: str | None
    labels: tuple[str | None, ...]

    def without_labels(self, axis: int) -> "Meaning | None":
        return _meaning(self.unit, [None if at == axis else x for at, x in enumerate(self.labels)])


def meaning_of(value: Any, depth: int = 0) -> Meaning | None:
    if isinstance(value, list | tuple):
        return _of_members(value, deeper(depth))
    if isinstance(value, Mapping):  # NumPy might take its keys
        raise TypeError(f"a {type(value).__name__} is not an array: pass it to a grouped call")
    refuse_recording(value)
    # A member's mask may show only once it is an array, and stacking would then drop it.
    refuse_mask(np.asanyarray(value) if depth and hasattr(value, "__array__") else value)
    own = _meaning(_unit(value), _labels(value))
    return (is_stacked(value) and _of_members(value, deeper(depth))) or own


def is_stacked(value: Any) -> bool:
    """Whether NumPy reads it member by member, as it does a deque."""
    if any(hasattr(value, f"__array{way}__") for way in ("", "_interface", "_struct")):
        return False
    is_flat = isinstance(value, str | bytes | bytearray | memoryview | range | array)
    return not is_flat and hasattr(value, "__getitem__") and hasattr(value, "__len__")


def refuse_mask(value: object) -> None:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError("a masked array would lose its mask: pass x.filled(...) instead")


def _meaning(unit: str | None, labels: list[str | None]) -> Meaning | None:
    while labels and labels[-1] is None:
        labels.pop()
    return Meaning(unit, tuple(labels)) if unit or labels else None


def _of_members(members: Any, depth: int) -> Meaning | None:
    """NumPy stacks a list's members, and looks only at their numbers."""
    if all(issubclass(kind, Number | np.generic | str) for kind in set(map(type, members))):
        return None
    meanings = [meaning_of(member, depth) for member in members]
    if len(set(meanings)) > 1:
        raise ValueError("the list's members differ in their units or labels")
    return meanings[0] and _meaning(meanings[0].unit, [None, *meanings[0].labels])


def _unit(value: Any) -> str | None:
    """As pint, unyt and astropy have it, also inside a pandas dtype or an xarray."""
    holders = [value, getattr(value, "dtype", None)]
    if hasattr(type(value), "dims"):
        if unit := getattr(value, "attrs", {}).get("units"):
            return str(unit)
        holders.append(getattr(value, "data", None))
    for holder in holders:
        for attribute in ("units", "unit"):
            # Asking the type, because a table offers its columns as attributes.
            if (
                hasattr(type(holder), attribute)
                and (unit := getattr(holder, attribute)) is not None
            ):
                return str(unit) or None
    return None


def _labels(value: Any) -> list[str | None]:
    kind = type(value)
    if hasattr(kind, "dims") and hasattr(kind, "indexes"):  # xarray
        names = [None if dim == f"dim_{at}" else repr(dim) for at, dim in enumerate(value.dims)]
        indexes = [_describe(value.indexes.get(dim, ())) for dim in value.dims]
        return [" ".join(filter(None, pair)) or None for pair in zip(names, indexes)]
    if hasattr(kind, "axes") and hasattr(kind, "index"):  # pandas
        return list(map(_describe, value.axes))
    for attribute in ("column_names", "columns"):  # Arrow, polars
        if hasattr(kind, attribute):
            return [None, _describe(getattr(value, attribute))]
    if hasattr(kind, "has_names"):  # torch's named tensors
        return [name and repr(name) for name in value.names]
    return []


def _describe(index: Any) -> str | None:
    index = index if hasattr(index, "tolist") else list(index)
    if (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1):  # a RangeIndex
        return None
    digest, counts_from_0 = hashlib.blake2b(digest_size=8), True
    for start in range(0, len(index), _LABELS_AT_ONCE):
        labels = _listed(index[start : start + _LABELS_AT_ONCE])
        counts_from_0 &= labels == list(range(start, start + len(labels)))
        digest.update(ascii(labels).encode())
    if counts_from_0:
        return None
    shown = repr(_listed(index[:_LABELS_SHOWN]))
    return (
        shown if len(index) <= _LABELS_SHOWN else f"{shown} and more (digest {digest.hexdigest()})"
    )


def _listed(labels: Any) -> Any:
    return labels if isinstance(labels, list) else labels.tolist()
