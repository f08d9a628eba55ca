"""The future of a submitted call."""

from __future__ import annotations

import threading
from _thread import start_new_thread
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from ringcoll._errors import log
from ringcoll._runtime.lock import Lock

Callback = Callable[[Future[Any]], object]


class CallFuture(Future[Any]):
    """A Future that stays sound if a signal handler raises in the middle of any of its methods.

    Future's own Condition is written in Python, and is left locked by a KeyboardInterrupt at the
    wrong moment. So this class uses bare locks, under the names that concurrent.futures.wait reads.
    It is running from the start: cancelling on one rank would leave the others waiting.
    """

    _result: Any = None
    _exception: BaseException | None = None
    _state = "RUNNING"

    def __init__(self) -> None:
        self._condition: Any = Lock()
        self._waiters: list[Any] = []
        self._callbacks: list[Callback] = []
        self._unfinished = threading.Lock()
        self._unfinished.acquire()

    def result(self, timeout: float | None = None) -> Any:
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._result

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != "FINISHED" and not self.wait(timeout):
            raise TimeoutError
        return self._exception

    def wait(self, timeout: float | None) -> bool:
        """Whether it has finished within `timeout` seconds."""
        # Acquiring inside `extend` records the outcome with no gap for a signal handler.
        acquired: list[bool] = []
        seconds = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        try:
            acquired.extend(map(self._unfinished.acquire, [True], [seconds]))
        finally:
            if acquired == [True]:
                self._unfinished.release()
        return self._state == "FINISHED"

    def add_done_callback(self, fn: Callback) -> None:
        callbacks.start()
        with self._condition:
            if self._state != "FINISHED":
                self._callbacks.append(fn)
                return
        _invoke(fn, self)

    def finish(self) -> None:
        """Publish the result or the exception. After an interruption, call it again."""
        with self._condition:
            if self._state != "FINISHED":
                self._state = "FINISHED"
                self._unfinished.release()
            for waiter in self._waiters:
                (waiter.add_result if self._exception is None else waiter.add_exception)(self)
            if self._callbacks:
                due, self._callbacks = self._callbacks, []
                callbacks.due.put((self, due))


class _CallbackThread:
    """Callbacks run here, in turn, so that none can hold up or overtake a ring's calls."""

    def __init__(self) -> None:
        self.due: SimpleQueue[tuple[Any, list[Callback]]] = SimpleQueue()
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            start_new_thread(self._serve, ())

    def drain(self, seconds: float) -> None:
        if self._started:
            reached = threading.Event()
            self.due.put((None, [lambda _: reached.set()]))
            reached.wait(seconds)

    def _serve(self) -> None:
        while True:
            future, due = self.due.get()
            while due:
                _invoke(due.pop(0), future)
            del future  # or an idle thread would keep the result alive


def _invoke(callback: Callback, future: Future[Any]) -> None:
    try:
        callback(future)
    except Exception:
        log.exception("a done-callback of %r raised", future)


callbacks = _CallbackThread()
