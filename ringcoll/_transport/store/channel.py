"""The FarChannel of a ring that has no far ranks. The walk still needs a buffer from it."""

from functools import cached_property
from typing import NoReturn

from ringcoll._transport.buffers import aligned_buffer


class NoChannel:
    messages = sent_bytes = 0

    def __init__(self, buffer_bytes: int) -> None:
        self._buffer_bytes = buffer_bytes

    @cached_property
    def _buffer(self) -> memoryview:
        return aligned_buffer(self._buffer_bytes)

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
