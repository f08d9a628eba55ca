"""Nested dicts, lists and tuples as one list, in an order that all ranks share; and back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from numbers import Number
from typing import Any

import numpy as np

from ringcoll._extension import hash_text

# From the outside in: positions in sequences, and the reprs of keys in dicts.
Path = tuple[int | str, ...]
# How to make a container of its members, and the same for each member that is a container.
_Skeleton = tuple[Callable[[list[Any]], Any], list["_Skeleton | None"]]

DEEPEST_NESTING = 64  # as many as a NumPy array has axes


def deeper(depth: int) -> int:
    if depth == DEEPEST_NESTING:
        raise ValueError(f"lists, tuples and dicts may be nested at most {DEEPEST_NESTING} deep")
    return depth + 1


@dataclass(slots=True)
class Structure:
    """All that there is to a group besides its leaves, none of which it keeps alive."""

    skeleton: _Skeleton
    is_dict: bool = False
    paths: list[Path] | None = None  # in the shared order; None for a flat list or tuple
    order: list[int] | None = None  # each leaf's position in the container, unless it is the same

    def digest(self) -> int:
        return 0 if self.paths is None else hash_text(str((self.is_dict, self.paths)))

    def name(self, index: int) -> str:
        first, *rest = self.paths[index] if self.paths else (index,)
        return str(first) + "".join(f"[{key}]" for key in rest)

    def rebuild(self, leaves: list[Any]) -> Any:
        if self.order:
            shared, leaves = leaves, leaves.copy()
            for position, leaf in zip(self.order, shared):
                leaves[position] = leaf
        make, members = self.skeleton
        return _build(self.skeleton, iter(leaves)) if members else make(leaves)


def flatten(group: object, what: str, like: object = None) -> tuple[list[Any], Structure]:
    """Where `like` has an array, whatever the group has there is one leaf."""
    if not isinstance(group, list | tuple | Mapping):
        kind = type(group).__name__
        raise TypeError(f"{what} must be a list, tuple or dict of tensors, not {kind}")
    if isinstance(group, list | tuple):
        leaves = list(group)
        if not any(issubclass(kind, list | tuple | Mapping) for kind in set(map(type, leaves))):
            return leaves, Structure((maker_of(group), []))
    leaves, paths = [], list[Path]()
    structure = Structure(_walk(group, like, (), leaves, paths), isinstance(group, Mapping))
    if structure.is_dict or paths != [(index,) for index in range(len(paths))]:
        structure.paths = sorted(paths)
        if structure.paths != paths:
            structure.order = sorted(range(len(paths)), key=paths.__getitem__)
            leaves = [leaves[position] for position in structure.order]
    return leaves, structure


def maker_of(container: Any) -> Callable[[list[Any]], Any]:
    """A function that makes another such container, of new members."""
    if isinstance(container, Mapping):
        empty: dict[Any, Any] = {}
        if isinstance(container, dict) and type(container) is not dict:
            empty = copy.copy(container)
            empty.clear()
        return partial(_filled, empty, list(container))
    return getattr(type(container), "_make", tuple if isinstance(container, tuple) else list)


def _filled(empty: dict[Any, Any], keys: list[Any], members: list[Any]) -> dict[Any, Any]:
    if type(empty) is dict:
        return dict(zip(keys, members))
    filled = copy.copy(empty)
    for key, member in zip(keys, members):
        filled[key] = member
    return filled


def _walk(group: Any, like: Any, path: Path, leaves: list[Any], paths: list[Path]) -> _Skeleton:
    members: list[_Skeleton | None] = []
    depth = deeper(len(path))
    for step, key, member in _members(group):
        other = _member_of(like, key) if like is not None else None
        if (
            type(member) is np.ndarray
            or not _is_container(member, depth)
            or hasattr(other, "shape")
        ):
            leaves.append(member)
            paths.append((*path, step))
            members.append(None)
        else:
            members.append(_walk(member, other, (*path, step), leaves, paths))
    return maker_of(group), members if any(members) or path else []


def _members(group: Any) -> Iterable[tuple[int | str, Any, Any]]:
    if not isinstance(group, Mapping):
        return [(index, index, member) for index, member in enumerate(group)]
    texts = [repr(key.item() if isinstance(key, np.generic) else key) for key in group]
    if len(set(texts)) < len(texts):
        raise ValueError("the dict's keys must have distinct reprs, by which ranks match them")
    return zip(texts, group, group.values())


def _member_of(group: Any, key: Any) -> Any:
    if isinstance(group, Mapping):
        return group.get(key)
    is_there = isinstance(group, list | tuple) and isinstance(key, int) and key < len(group)
    return group[key] if is_there else None


def _is_container(value: object, depth: int) -> bool:
    """A plain list or tuple of nothing but numbers is one array, as it is to NumPy."""
    if isinstance(value, Mapping) or (isinstance(value, tuple) and not value):
        return True
    return isinstance(value, list | tuple) and not _is_numbers(value, depth)


def _is_numbers(value: object, depth: int) -> bool:
    if isinstance(value, list | tuple):
        return not hasattr(value, "_make") and all(map(_is_numbers, value, repeat(deeper(depth))))
    return isinstance(value, Number | np.generic)


def _build(skeleton: _Skeleton, leaves: Iterator[Any]) -> Any:
    make, members = skeleton
    return make([next(leaves) if each is None else _build(each, leaves) for each in members])
