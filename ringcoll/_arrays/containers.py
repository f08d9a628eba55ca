"""Nested dicts, lists and tuples as one list, in an order that all ranks share; and back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from ringcoll._extension import as_bytes, hash_bytes, hash_text

# From the outside in: positions in sequences, and the reprs of keys in dicts.
KeyPath = tuple[int | str, ...]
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
    is_dict: bool
    # These two are in the shared order: that of the places if a leaf is in a dict.
    paths: list[KeyPath]
    places: list[int]  # the paths' hashes
    order: list[int] | None  # each leaf's position in the container, unless it is the same

    def name(self, index: int) -> str:
        return name_of(self.paths[index])

    def is_flat(self) -> bool:
        return not self.is_dict and self.paths == [(index,) for index in range(len(self.paths))]

    def rebuild(self, leaves: list[Any]) -> Any:
        if self.order:
            shared, leaves = leaves, leaves.copy()
            for position, leaf in zip(self.order, shared):
                leaves[position] = leaf
        return _build(self.skeleton, iter(leaves))


class _Leaf(NamedTuple):
    value: Any
    path: KeyPath
    place: int


def name_of(path: KeyPath) -> str:
    return str(path[0]) + "".join(f"[{key}]" for key in path[1:])


def place_of(steps: tuple[int, ...]) -> int:
    """From a path's positions, and its keys' hashes. csrc/operands.c has the twin."""
    return hash_bytes(as_bytes(steps))


def flatten(group: object, what: str, like: object = None) -> tuple[list[Any], Structure]:
    """Where `like` has an array, whatever the group has there is one leaf."""
    if not isinstance(group, list | tuple | Mapping):
        kind = type(group).__name__
        raise TypeError(f"{what} must be a list, tuple or dict of tensors, not {kind}")
    leaves, order = list[_Leaf](), None
    skeleton = _walk(group, like, (), (), leaves)
    if any(str in map(type, leaf.path) for leaf in leaves):
        order = sorted(range(len(leaves)), key=lambda position: leaves[position].place)
        leaves = [leaves[position] for position in order]
    values, paths, places = map(list, zip(*leaves)) if leaves else ([], [], [])
    return values, Structure(skeleton, isinstance(group, Mapping), paths, places, order)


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
    filled = copy.copy(empty)
    for key, member in zip(keys, members):
        filled[key] = member
    return filled


def _walk(
    group: Any, like: Any, path: KeyPath, steps: tuple[int, ...], leaves: list[_Leaf]
) -> _Skeleton:
    members: list[_Skeleton | None] = []
    depth = deeper(len(path))
    for name, step, key, member in _members(group):
        other = _member_of(like, key) if like is not None else None
        if (
            type(member) is np.ndarray
            or not _is_container(member, depth)
            or hasattr(other, "shape")
        ):
            leaves.append(_Leaf(member, (*path, name), place_of((*steps, step))))
            members.append(None)
        else:
            members.append(_walk(member, other, (*path, name), (*steps, step), leaves))
    return maker_of(group), members


def _members(group: Any) -> Iterable[tuple[int | str, int, Any, Any]]:
    if not isinstance(group, Mapping):
        return [(index, index, index, member) for index, member in enumerate(group)]
    keys = [key.item() if isinstance(key, np.generic) else key for key in group]
    texts = list(map(repr, keys))
    if len(set(texts)) < len(texts):
        raise ValueError("the dict's keys must have distinct reprs, by which ranks match them")
    # C hashes a string where it lies, without making its repr.
    steps = [
        hash_text(key) if isinstance(key, str) and text == str.__repr__(key) else ~hash_text(text)
        for key, text in zip(keys, texts)
    ]
    return zip(texts, steps, group, group.values())


def _member_of(group: Any, key: Any) -> Any:
    if isinstance(group, Mapping):
        return group.get(key)
    is_there = isinstance(group, list | tuple) and key in range(len(group))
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
