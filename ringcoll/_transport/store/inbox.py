"""A rank's inbox: a file that the other ranks append records to.

Posting never waits, and a record outlives its sender.
"""

import os
import pickle
import struct
from collections import defaultdict, deque
from enum import IntEnum
from typing import Any

from ringcoll._runtime.lock import Lock
from ringcoll._transport.store.files import Address, OwnFile

# The sender's token, the kind, whether the record goes on in its next page, and a part of it.
# Linux writes whole pages, so a sender that is killed leaves later records in place.
_PART_BYTES = 4078
_PAGE = struct.Struct(f"16sB?{_PART_BYTES}s")
_DISCARDED_AT_ONCE = 256 << 10


class Kind(IntEnum):
    SHARE, FAILURE = range(2)  # while the ring is made
    NOTICE, MESSAGE, RECEIPT = range(2, 5)


class Inbox:
    """Records are pickled, which is safe because only this user can write to the file."""

    def __init__(self) -> None:
        self._file, self._lock = OwnFile(), Lock()
        self.address = self._file.address
        self._read = self._discarded = 0
        self._records: dict[int, deque[tuple[str, bytes]]] = {kind: deque() for kind in Kind}
        self._parts: dict[bytes, bytes] = defaultdict(bytes)

    def post(self, target: Address, kind: Kind, value: object) -> None:
        """It does nothing if the target has gone."""
        if (descriptor := reach(target)) is not None:
            try:
                self.write(descriptor, kind, value)
            finally:
                os.close(descriptor)

    def write(self, descriptor: int, kind: Kind, value: object) -> None:
        """The same, for a target that has been reached."""
        data, token = pickle.dumps(value), self.address.token.encode()
        pages = (
            _PAGE.pack(token, kind, end < len(data), data[end - _PART_BYTES : end])
            for end in range(_PART_BYTES, len(data) + _PART_BYTES, _PART_BYTES)
        )
        os.write(descriptor, b"".join(pages))

    def has(self, kind: Kind) -> bool:
        with self._lock:
            while not self._records[kind] and self._read_page():
                pass
            return bool(self._records[kind])

    def take(self, kind: Kind) -> tuple[str, Any] | None:
        """The oldest record of this kind, after its sender's token."""
        with self._lock:
            if not self.has(kind):
                return None
            token, data = self._records[kind].popleft()
            return token, pickle.loads(data)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _read_page(self) -> bool:
        file = self._file
        page = os.pread(file.descriptor, _PAGE.size, self._read) if file.is_open else b""
        if len(page) < _PAGE.size:
            return False
        token, kind, goes_on, part = _PAGE.unpack(page)
        record = token.decode(), self._parts[token] + part
        # No call comes between these statements, and so no signal handler.
        self._read += _PAGE.size
        self._parts[token] = record[1] if goes_on else b""
        if not goes_on:
            self._records[kind].append(record)
        if not self._read % _DISCARDED_AT_ONCE:
            file.discard(self._discarded, self._read)
            self._discarded = self._read
        return True


def reach(inbox: Address) -> int | None:
    return inbox.open(os.O_WRONLY | os.O_APPEND)
