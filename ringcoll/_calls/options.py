"""A call's options: all its arguments but its arrays and its name."""

import operator
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._arrays.elements import Element
from ringcoll._calls.functions import Function
from ringcoll._calls.op_names import resolve_op
from ringcoll._ops import Adasum, Average, Op, check_op, identity_of


class Signature(NamedTuple):
    """The options that decide a call's plan. What a collective does not take is None."""

    function: Function
    collective: Collective
    op: Op | None = None
    wide: bool | None = None
    root: int | None = None

    def facts(self) -> tuple[tuple[str, object], ...]:
        exclusive = self.collective is Collective.EXCLUSIVE_SCAN
        return ("op", self.op), ("root", self.root), ("wide", self.wide), ("exclusive", exclusive)


def read_signature(function: Function, ranks: int, given: Mapping[str, Any]) -> Signature:
    collective = function.collective
    assert collective
    if _flag(given.get("exclusive", False), "exclusive"):
        collective = Collective.EXCLUSIVE_SCAN
    root = integer(given["root"], "root") if "root" in given else None
    op = resolve_op(given["op"]) if "op" in given else None
    wide = _flag(given["wide"], "wide") if "wide" in given else None
    if root is not None:
        check_root(root, ranks)
    if function.collective is Collective.SCAN and op in (Average, Adasum):
        raise ValueError(f"scan does not take op={op}, which needs every rank's term")
    return Signature(function, collective, op, wide, root)


def check_root(root: int, ranks: int) -> None:
    if not 0 <= root < ranks:
        raise ValueError(f"root {root} is not one of the {ranks} ranks")


@lru_cache(maxsize=256)
def check_element(signature: Signature, element: Element) -> None:
    if signature.op:
        check_op(signature.op, element)
        if signature.collective is Collective.EXCLUSIVE_SCAN:
            identity_of(signature.op, element.storage)


class Options(NamedTuple):
    """The options that concern a call's shapes. Only front ends give the last two."""

    axis: int
    concat_axis: int | None
    sizes: tuple[int, ...] | str | None
    return_sizes: bool
    arriving: tuple[int, ...]  # the length that each rank must send to this one
    may_overlap: bool  # an input that overlaps its output is copied, and not refused


def read_options(ranks: int, given: Mapping[str, Any]) -> Options:
    concat_axis, sizes, arriving = map(given.get, ("concat_axis", "sizes", "arriving"))
    return Options(
        integer(given.get("axis", 0), "axis"),
        None if concat_axis is None else integer(concat_axis, "concat_axis"),
        None if sizes is None else read_sizes(sizes, ranks),
        _flag(given.get("return_sizes", False), "return_sizes"),
        () if arriving is None else tuple(map(int, arriving)),
        given.get("may_overlap", False),
    )


def _flag(value: object, what: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def integer(value: Any, what: str) -> int:
    try:
        return int(operator.index(value))
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None


def read_sizes(sizes: object, ranks: int) -> tuple[int, ...] | str:
    if isinstance(sizes, str) and sizes == "balanced":
        return sizes
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        error = ValueError if isinstance(sizes, str) else TypeError
        raise error(f'sizes must be "balanced" or a list of lengths, not {sizes!r}')
    lengths = tuple([integer(size, "each of sizes") for size in sizes])
    if len(lengths) != ranks or min(lengths) < 0:
        raise ValueError(
            f"sizes must give a length of 0 or more to each of {ranks} ranks, not {list(lengths)}"
        )
    return lengths
