"""Private memory for segments."""

import numpy as np

from ringcoll._algorithms.choose import LINE_BYTES


def aligned_buffer(size: int) -> memoryview:
    """At least `size` bytes, from the start of a cache line."""
    memory = np.empty(size + LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % LINE_BYTES :].data
