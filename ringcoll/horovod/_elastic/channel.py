"""A connection between a rank and the launcher, open only to those who know the job's key."""

import hmac
import os
import pickle
import socket
from contextlib import suppress
from typing import Any

RANK, LAUNCHER = b"rank", b"launcher"
GREETING_SECONDS = 30.0
_GREETING_BYTES = 32


class SecureSocket:
    """Every failure is an OSError. Nothing is unpickled before both ends have shown the key."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader, self._writer = connection.makefile("rb"), connection.makefile("wb")

    def greet(self, key: bytes, own_role: bytes, other_role: bytes) -> None:
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.settimeout(GREETING_SECONDS)
        own = os.urandom(_GREETING_BYTES)
        other = self._trade(own)
        proof = self._trade(hmac.digest(key, own_role + own + other, "sha256"))
        if not hmac.compare_digest(proof, hmac.digest(key, other_role + other + own, "sha256")):
            raise PermissionError("the other end does not belong to this job")
        self._socket.settimeout(None)

    def send(self, value: object) -> None:
        pickle.dump(value, self._writer)
        self._writer.flush()

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except (EOFError, pickle.UnpicklingError):
            raise ConnectionError("the other end has gone") from None

    def interrupt(self) -> None:
        """Wake the thread that is using it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a fork, which would otherwise keep the connection open after its parent's death."""
        with suppress(OSError):
            os.close(self._socket.detach())

    def close(self) -> None:
        for part in (self._writer, self._reader, self._socket):
            with suppress(OSError):
                part.close()

    def _trade(self, data: bytes) -> bytes:
        self._socket.sendall(data)
        return self._reader.read(_GREETING_BYTES)
