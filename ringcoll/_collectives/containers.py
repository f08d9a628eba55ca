"""Dicts as lists in an order that all ranks share, and results in the caller's container."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np


def flatten(xs: Mapping[Any, Any], out: object) -> tuple[list[Any], tuple[str, ...]]:
    """The keys in their shared order, and their reprs."""
    by_text = {repr(key.item() if isinstance(key, np.generic) else key): key for key in xs}
    if len(by_text) < len(xs):
        raise ValueError("the dict's keys must have distinct reprs, by which ranks match them")
    if out is not None and not isinstance(out, Mapping):
        raise TypeError(f"out must be a dict, as xs is, not {type(out).__name__}")
    if out is not None and out.keys() != xs.keys():
        raise ValueError(f"out and xs differ in these keys: {set(out) ^ set(xs)}")
    texts = sorted(by_text)
    return [by_text[text] for text in texts], tuple(texts)


def refill_dict(xs: Mapping[Any, Any], keys: list[Any], results: list[Any]) -> Mapping[Any, Any]:
    refilled = copy.copy(xs) if isinstance(xs, dict) else dict(xs)
    for key, result in zip(keys, results):
        refilled[key] = result
    return refilled


def refill_sequence(xs: Any, results: list[Any]) -> Any:
    if hasattr(xs, "_make"):
        return xs._make(results)
    return tuple(results) if isinstance(xs, tuple) else results
