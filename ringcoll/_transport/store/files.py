"""Anonymous files that the same user's other processes reach through /proc.

The kernel keeps other users out, and the path leads nowhere once the file's owner has ended. So
an address also tells whether its rank is alive, whatever children the rank has left behind.
"""

import mmap
import os
import secrets
from typing import NamedTuple

from ringcoll._extension import native

_GONE = FileNotFoundError, PermissionError, ProcessLookupError


class Address(NamedTuple):
    token: str  # the file's random name: the two numbers may have been reused
    pid: int
    descriptor: int

    def is_alive(self) -> bool:
        return self._is_at(f"/proc/{self.pid}/fd/{self.descriptor}")

    def process_has_ended(self) -> bool:
        """Unlike a signal, this can tell before the parent has waited for the process."""
        return not os.path.exists(f"/proc/{self.pid}/exe")

    def open(self, flags: int) -> int | None:
        """None if its owner has closed it."""
        try:
            # This opens nothing yet. The number may now stand for a terminal, or the user's data.
            pinned = os.open(f"/proc/{self.pid}/fd/{self.descriptor}", os.O_PATH)
        except _GONE:
            return None
        try:
            return os.open(path, flags) if self._is_at(path := f"/proc/self/fd/{pinned}") else None
        finally:
            os.close(pinned)

    def _is_at(self, path: str) -> bool:
        try:
            is_named = os.readlink(path) == f"/memfd:ringcoll-{self.token} (deleted)"
            return is_named and os.stat(path).st_uid == os.geteuid()
        except _GONE:
            return False


class OwnFile:
    is_open = True

    def __init__(self) -> None:
        token = secrets.token_hex(8)
        self.descriptor = native.anonymous_file(f"ringcoll-{token}")
        os.fchmod(self.descriptor, 0o600)
        self.address = Address(token, os.getpid(), self.descriptor)

    def discard(self, start: int, end: int) -> None:
        """Give back the pages that hold these bytes. `start` is where one begins."""
        with mmap.mmap(self.descriptor, end - start, offset=start) as pages:
            pages.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            os.close(self.descriptor)


def others_can_reach() -> bool:
    """Linux closes /proc/PID to the user's own processes after a change of user or privileges."""
    return os.path.isdir("/proc/self/fd") and os.stat("/proc/self/fd").st_uid == os.geteuid()
