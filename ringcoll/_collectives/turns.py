"""One call at a time on a ring, in the order in which the calls were made."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import numpy as np

from ringcoll._caller import call_site, deferred_site
from ringcoll._errors import RingError

# The words of the gate. Each is a thread's identity, or 0.
_REPLAYING, _LOCKED, _RESERVED_FOR = range(3)


class Turns:
    """While calls wait in the background, the ring is reserved for the thread that runs them.

    csrc/replay.c takes its turns through `gate` alone, and only when nobody holds the lock.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.gate = np.zeros(3, np.uint64)
        self._words = self.gate.data
        self._tasks: SimpleQueue[tuple[Callable[[], Any], Future[Any], str] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._backlog = 0
        self._backlog_changed = threading.Condition()

    @property
    def busy(self) -> bool:
        return bool(self._words[_REPLAYING] or self._words[_LOCKED])

    def __enter__(self) -> None:
        words, thread = self._words, threading.get_ident()
        if thread in (words[_REPLAYING], words[_LOCKED]):
            raise RingError(
                "this thread is already inside a call on this ring (is this a signal handler?)"
            )
        if words[_RESERVED_FOR]:
            self.drain()
        self._lock.acquire()
        try:
            words[_LOCKED] = thread
            while words[_REPLAYING]:
                time.sleep(0.001)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._words[_LOCKED] = 0
        self._lock.release()

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        # Cancelling on one rank would leave the others waiting, so it cannot be cancelled.
        future.set_running_or_notify_cancel()
        with self._backlog_changed:
            if self._thread is None:
                # A daemon, because after a failure the process must not wait for it.
                self._thread = threading.Thread(target=self._serve, name="ringcoll", daemon=True)
                self._thread.start()
            self._backlog += 1
            self._words[_RESERVED_FOR] = self._thread.ident or 0
            self._tasks.put((task, future, call_site()))
        return future

    def drain(self) -> None:
        if threading.current_thread() is not self._thread:
            with self._backlog_changed:
                self._backlog_changed.wait_for(lambda: not self._backlog)

    def stop_thread(self) -> None:
        if self._thread:
            self._tasks.put(None)

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        """A function of its own, so that an idle thread keeps no task's arrays alive."""
        if (item := self._tasks.get()) is None:
            return False
        task, future, site = item
        deferred_site.set(site)
        settle: Callable[[Any], None]
        try:
            outcome, settle = task(), future.set_result
        except BaseException as error:
            outcome, settle = error, future.set_exception
        with self._backlog_changed:
            self._backlog -= 1
            if not self._backlog:
                self._words[_RESERVED_FOR] = 0
                self._backlog_changed.notify_all()
        settle(outcome)
        return True
