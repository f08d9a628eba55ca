"""The C extension, or None if it was not built."""

import importlib
import sys
from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING

__all__ = ["NO_EXTENSION", "as_bytes", "hash_bytes", "hash_text", "native"]

NO_EXTENSION = "the C extension is not installed"

if TYPE_CHECKING:
    from ringcoll import _native as native
else:
    try:
        native = importlib.import_module("ringcoll._native")
    except ImportError:
        native = None
    # Importing it turns a free-threaded Python's GIL on, unless the user has forbidden that.
    if native and sys.version_info >= (3, 13) and not sys._is_gil_enabled():
        native, NO_EXTENSION = None, "the C extension needs the GIL, which is turned off"


def _hash_bytes(data: bytes, /) -> int:
    """As a signed 64-bit number. csrc/hash.h is the twin."""
    value = 0xCBF29CE484222325
    for word in array("Q", data + bytes(-len(data) % 8)):
        value = (value ^ word) * 0x9E3779B97F4A7C15 % 2**64
        value ^= value >> 32
    return value - (value >> 63 << 64)


hash_bytes = native.hash_bytes if native else _hash_bytes


def as_bytes(words: Iterable[int]) -> bytes:
    return array("q", words).tobytes()


def hash_text(text: str) -> int:
    """The same in every process, which `hash` of a string is not."""
    data = text.encode(errors="surrogatepass")
    return hash_bytes(as_bytes([len(data)]) + data)
