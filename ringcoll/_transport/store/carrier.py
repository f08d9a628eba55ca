"""Messages between two ranks, through their inboxes.

A large body stays in a file of its sender's until a receive has matched it. So, as over MPI, a
sender that waits cannot run ahead of its receiver.
"""

import mmap
import os
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from time import monotonic  # by name, so that a test's mock of it stays out
from types import SimpleNamespace
from typing import Any

import numpy as np

from ringcoll._arrays.elements import Array
from ringcoll._extension import native
from ringcoll._transport.interfaces import Envelope
from ringcoll._transport.store.files import Address, OwnFile
from ringcoll._transport.store.inbox import Kind, reach
from ringcoll._transport.store.notices import LOOK_SECONDS, InboxNotices

_INLINE_BYTES = 3 << 10
# After this many, a small message too waits for its receiver: each takes a page of the inbox.
_MOST_AHEAD = 1024
# New pages cost more than the copy, so the file keeps its first ones for the next message.
_KEPT_BYTES = 16 << 20
# The request of a message whose other end has gone. That rank's notice ends the wait.
_NEVER = SimpleNamespace(Test=lambda: False)
_NOTHING = np.empty(0, np.uint8)


class _Body:
    """Looks like an MPI request."""

    is_read = False

    def __init__(self, end: int, look: Callable[[], None]) -> None:
        self.end, self._look = end, look

    def Test(self) -> bool:
        self._look()
        return self.is_read


class InboxCarrier:
    allows_threads, failure = True, OSError

    def __init__(self, notices: InboxNotices) -> None:
        self._notices, self._inbox, self.on_stop = notices, notices.inbox, notices.on_stop
        self._descriptors: dict[int, int] = {}  # of the inboxes that it has written to
        self._sent: Counter[int] = Counter()
        self._next_look = [0.0] * notices.ranks
        self._bodies: OwnFile | None = None
        self._mappings: dict[Address, Array] = {}
        self._unread: dict[int, _Body] = {}  # by their starts, in order
        self.on_stop.append(self._close)

    def send(self, data: Array, contents: str, target: int, tag: int) -> Iterable[Any]:
        if (now := monotonic()) > self._next_look[target]:
            if not self._notices.addresses[target].is_alive():
                return [_NEVER]
            self._next_look[target] = now + LOOK_SECONDS
        self._sent[target] += 1
        if len(data) <= _INLINE_BYTES and self._sent[target] % _MOST_AHEAD:
            self._post(target, Kind.MESSAGE, (tag, contents, data.tobytes()))
            return []
        file = self._bodies = self._bodies or OwnFile()
        start = next((body.end + 1 for body in reversed(self._unread.values())), 0)
        start += -start % mmap.PAGESIZE
        body = _Body(start + len(data), self._read_receipts)
        os.posix_fallocate(file.descriptor, start, len(data) or 1)  # or a shortage would be fatal
        self._mapped(file.address, body.end)[start:][: len(data)] = data
        self._unread[start] = body
        self._post(target, Kind.MESSAGE, (tag, contents, (tuple(file.address), start, body.end)))
        return [body]

    def arrival(self) -> Envelope | None:
        if not (record := self._inbox.take(Kind.MESSAGE)):
            return None
        token, (tag, contents, body) = record
        sender = self._notices.rank_of[token]
        return Envelope(sender, tag, contents, partial(self._fetch, sender, body))

    def finish_later(self, requests: Iterable[Any]) -> None:
        """Nothing refers to the caller's memory."""

    def _fetch(self, sender: int, where: Any) -> tuple[Array, list[Any]]:
        if isinstance(where, bytes):
            return np.frombuffer(bytearray(where), np.uint8), []
        address, start, end = where
        body = self._mapped(Address(*address), end)[start:end].copy()
        if len(body) < end - start:
            return body, [_NEVER]
        self._post(sender, Kind.RECEIPT, start)
        return body, []

    def _mapped(self, file: Address, end: int) -> Array:
        """At least up to `end`, unless the file's owner has gone."""
        known = self._mappings.get(file, _NOTHING)
        if len(known) >= end or (descriptor := file.open(os.O_RDWR)) is None:
            return known
        try:
            memory = memoryview(native.Mapping(descriptor, 2 * end))  # with room to grow
        finally:
            os.close(descriptor)
        self._mappings[file] = mapped = np.frombuffer(memory, np.uint8)
        return mapped

    def _read_receipts(self) -> None:
        while self._bodies and (record := self._inbox.take(Kind.RECEIPT)):
            body = self._unread.pop(start := record[1])
            body.is_read = True
            if body.end > (first := max(start, _KEPT_BYTES)):
                self._bodies.discard(first, body.end)

    def _post(self, rank: int, kind: Kind, value: object) -> None:
        if rank not in self._descriptors:
            if (descriptor := reach(self._notices.addresses[rank])) is None:
                return
            self._descriptors[rank] = descriptor
        self._inbox.write(self._descriptors[rank], kind, value)

    def _close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])
        self._mappings.clear()
        if self._bodies:
            self._bodies.close()
