"""Messages between two ranks, over mpi4py.

A message is a header, with the user's tag, and a body. MPI's own tags would be too few, and a
receive could not be sized: Open MPI writes past the end of a buffer that is too small.
"""

import struct
from collections.abc import Iterable
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from ringcoll._arrays.elements import Array
from ringcoll._transport.interfaces import Envelope
from ringcoll._transport.mpi.library import MessageTag, allows_threads, load_mpi, world_of
from ringcoll._transport.mpi.notices import MpiNotices

# The user's tag, the body's MPI tag, its bytes, and what they hold.
_HEADER = struct.Struct("qqq72s")
# A body this small follows its header in one message, which MPI sends without waiting.
_INLINE_BYTES = 3 << 10
_PIECE_BYTES = 1 << 30  # before MPI 4, a count is an int


class MpiCarrier:
    def __init__(self, notices: MpiNotices) -> None:
        self._comm, self._mpi = notices.comm, (mpi := load_mpi())
        self.finish_later, self.on_stop = notices.finish_later, notices.on_stop
        self.allows_threads, self.failure = allows_threads(), mpi.Exception
        self._body_tags = range(MessageTag.FIRST_BODY, world_of(mpi).Get_attr(mpi.TAG_UB) + 1)
        self._sent, self._status = 0, mpi.Status()

    def send(self, data: Array, contents: str, target: int, tag: int) -> Iterable[Any]:
        inline, pieces = (b"", _pieces(data.copy())) if len(data) > _INLINE_BYTES else (data, [])
        self._sent += 1
        body_tag = self._body_tags[self._sent % len(self._body_tags)]
        header = _HEADER.pack(tag, body_tag, len(data), contents.encode()) + bytes(inline)
        tags = [MessageTag.HEADER] + [body_tag] * len(pieces)
        # They start as they are listed, so no signal handler can come between header and body.
        return map(self._comm.Isend, [header, *pieces], repeat(target), tags)

    def arrival(self) -> Envelope | None:
        status = self._status
        if not (probed := self._comm.Improbe(self._mpi.ANY_SOURCE, MessageTag.HEADER, status)):
            return None
        probed.Recv(message := bytearray(status.Get_count()))
        tag, body_tag, size, contents = _HEADER.unpack_from(message)
        fetch = partial(self._fetch, message, sender := status.Get_source(), body_tag, size)
        return Envelope(sender, tag, contents.rstrip(b"\0").decode(), fetch)

    def _fetch(
        self, message: bytearray, sender: int, tag: int, size: int
    ) -> tuple[Array, list[Any]]:
        if size <= _INLINE_BYTES:
            return np.frombuffer(message, np.uint8)[_HEADER.size :], []
        body = np.empty(size, np.uint8)
        return body, [self._comm.Irecv(piece, sender, tag) for piece in _pieces(body)]


def _pieces(body: Array) -> list[Array]:
    return [body[start : start + _PIECE_BYTES] for start in range(0, len(body), _PIECE_BYTES)]
