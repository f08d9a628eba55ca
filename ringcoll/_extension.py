"""The C extension, or None if it was not built."""

import importlib
import sys
from typing import TYPE_CHECKING

__all__ = ["NO_EXTENSION", "hash_bytes", "hash_text", "native"]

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
