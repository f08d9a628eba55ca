"""The FarChannel of a ring that has no far ranks. The walk still needs a buffer from it."""

from functools import cached_property
from typing import NoReturn

import numpy as np

from ringcoll._algorithms.choose import LINE_BYTES


class NoChannel:
    messages = sent_bytes = 0

    def __init__(self, buffer_bytes: int) -> None:
        self._buffer_bytes = buffer_bytes

    @cached_property
    def _buffer(self) -> memoryview:
        memory = np.empty(self._buffer_bytes + LINE_BYTES, np.uint8)
        return memory[-memory.ctypes.data % LINE_BYTES :].data

    def landings(self, schedule: object) -> list[memoryview]:
        return []

    def reserve(self) -> memoryview:
        return self._buffer

    def close(self) -> None:
        vars(self).pop("_buffer", None)

    def _do_nothing(self, *_: object, **__: object) -> None:
        pass

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("every rank is in this one's shared memory")

    begin = finish_sends = progress = abandon = _do_nothing
    send = receive = _refuse
