"""The C extension, or None if it was not built."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["hash_bytes", "hash_text", "native"]

if TYPE_CHECKING:
    from ringcoll import _native as native
else:
    try:
        native = importlib.import_module("ringcoll._native")
    except ImportError:
        native = None


def _fnv1a(data: bytes, /) -> int:
    """As a signed 64-bit number. csrc/native.h has the twin."""
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    return value - (value >> 63 << 64)


hash_bytes = native.hash_bytes if native else _fnv1a


def hash_text(text: str) -> int:
    """The same in every process, which `hash` of a string is not."""
    return hash_bytes(text.encode(errors="surrogatepass"))
