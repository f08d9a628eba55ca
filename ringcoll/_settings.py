"""A ring's settings: from `Ring(...)`, else from the environment."""

import math
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Settings(NamedTuple):
    timeout: float = 1800.0
    warn_after: float = 60.0
    link: str = "auto"
    kernels: str = "auto"
    segment_bytes: int | None = None  # None leaves it to the link
    algorithm: str = "auto"
    levels: str = "auto"
    single_copy: str = "auto"
    given_timeout: float = math.inf  # for calls that have none unless it is set


def _seconds(value: Any) -> float:
    seconds = float(value)
    if not seconds >= 0:
        raise ValueError
    return seconds or math.inf


def _byte_count(value: Any) -> int:
    count = int(value) if isinstance(value, str) else operator.index(value)
    if count < 1:
        raise ValueError
    return count


def _one_of(*words: str) -> tuple[Callable[[Any], str], str]:
    return lambda value: words[words.index(str(value).strip().lower())], " or ".join(words)


_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "timeout": (_seconds, "a number of seconds, or 0 for never"),
    "warn_after": (_seconds, "a number of seconds, or 0 for never"),
    "link": _one_of("auto", "mpi", "shm"),
    "kernels": _one_of("auto", "numpy"),
    "segment_bytes": (_byte_count, "a positive whole number of bytes"),
    "algorithm": _one_of("auto", "ring", "direct"),
    "levels": _one_of("auto", "flat"),
    "single_copy": _one_of("auto", "always", "never"),
}


def read_settings(given: Mapping[str, object]) -> Settings:
    values = {}
    for field, (parse, expected) in _PARSERS.items():
        origin, value = field, given.get(field)
        if value is None:
            origin = f"RINGCOLL_{field.upper()}"
            value = os.environ.get(origin) or None
        if value is not None:
            try:
                values[field] = parse(value)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{origin} must be {expected}, not {value!r}") from None
    return Settings(**values, given_timeout=values.get("timeout", math.inf))


def settings_before_a_ring() -> Settings:
    """The environment's, or the defaults if one is bad: making a ring reports that."""
    try:
        return read_settings({})
    except ValueError:
        return Settings()
