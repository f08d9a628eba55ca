"""A lock that an exception from a signal handler cannot leave held."""

import _thread
import sys


class _GuardedLock(_thread.RLock):  # type: ignore[misc]
    """Python 3.14 runs signal handlers after an `__enter__` written in C, and before the block
    that leads to `__exit__`. It runs none there after one written in Python."""

    __slots__ = ()

    def __enter__(self) -> None:  # type: ignore[override]
        try:
            self.acquire()
        except BaseException:
            try:  # noqa: SIM105 (a call could be interrupted again)
                self.release()
            except RuntimeError:  # it was still waiting
                pass
            raise


Lock = _GuardedLock if sys.version_info >= (3, 14) else _thread.RLock
