"""The element types that can travel."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Element(NamedTuple):
    """A dtype's name, and the native-endian NumPy dtype that holds its bits."""

    name: str
    storage: np.dtype[Any]

    @property
    def is_half(self) -> bool:
        return self.name in ("float16", "bfloat16")

    @property
    def is_inexact(self) -> bool:
        return self.is_half or self.storage.kind in "fc"


# NumPy has no bfloat16 of its own, and ml_dtypes is optional.
BFLOAT16 = Element("bfloat16", np.dtype(np.uint16))


@lru_cache(maxsize=128)
def element_of(dtype: np.dtype[Any]) -> Element:
    if dtype.name == BFLOAT16.name:
        return BFLOAT16
    if dtype.kind not in "biufc" or dtype.isbuiltin == 2:  # 2: defined outside NumPy
        what = "string dtype" if dtype.kind in "SUT" else "dtype"
        raise TypeError(
            f"{what} {dtype} is not supported: use an integer, float, complex or bool type"
        )
    return Element(dtype.name, np.dtype(dtype.name))
