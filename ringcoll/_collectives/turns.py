"""One call at a time on a ring."""

import threading

import numpy as np

from ringcoll._errors import RingError

_BUSY = 0


class Turns:
    """csrc/replay.c takes its turns through the same `lock` and `gate`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.gate = np.zeros(2, np.uint64)
        self._words = self.gate.data

    @property
    def busy(self) -> bool:
        return bool(self._words[_BUSY])

    def __enter__(self) -> None:
        self.lock.acquire()
        if self._words[_BUSY]:
            self.lock.release()
            raise RingError(
                "this thread is already inside a call on this ring (is this a signal handler?)"
            )
        self._words[_BUSY] = 1

    def __exit__(self, *exception: object) -> None:
        self._words[_BUSY] = 0
        self.lock.release()
