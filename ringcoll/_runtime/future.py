"""The future of a submitted call."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from ringcoll._errors import log, summarize
from ringcoll._runtime.callbacks import Origin, callback_thread, run_from
from ringcoll._runtime.lock import Lock

Callback = Callable[[Future[Any]], object]

# What to say of each failed future, unless the program reads it before it is dropped.
_unread: dict[weakref.ref[CallFuture], str] = {}


class CallFuture(Future[Any]):
    """A Future that stays sound if a signal handler raises in the middle of any of its methods.

    Future's own Condition is written in Python, and is left locked by a KeyboardInterrupt at the
    wrong moment. So this class uses bare locks, under the names that concurrent.futures.wait reads.
    It is running from the start: cancelling on one rank would leave the others waiting.
    """

    _result: Any = None
    _exception: BaseException | None = None
    _state = "RUNNING"
    site: str | None = None  # where the call was submitted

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
        if self._exception is not None:
            _unread.pop(weakref.ref(self), None)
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

    def origin(self) -> Origin:
        """Of the calls that its callbacks make."""
        raise NotImplementedError

    def add_done_callback(self, fn: Callback) -> None:
        callback_thread.start()
        with self._condition:
            if self._state != "FINISHED" or self._callbacks:  # it must not overtake those
                self._callbacks.append(fn)
                return
        self._invoke(fn, Exception)

    def finish(self) -> None:
        """Publish the result or the exception. After an interruption, call it again."""
        with self._condition:
            if self._state != "FINISHED":
                if self._exception is not None:
                    _unread[weakref.ref(self, _report_unread)] = (
                        f"the call submitted at {self.site} failed, and nothing read its future: "
                        f"{summarize(self._exception)}"
                    )
                self._state = "FINISHED"
                self._unfinished.release()
            for waiter in self._waiters:
                (waiter.add_result if self._exception is None else waiter.add_exception)(self)
            if self._callbacks:
                callback_thread.due.put(self._run_callbacks)

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._invoke(self._callbacks[0], BaseException)
            with self._condition:
                del self._callbacks[0]

    def _invoke(self, callback: Callback, logged: type[BaseException]) -> None:
        try:
            run_from(self.origin(), partial(callback, self))
        except logged:
            log.exception("a done-callback of %r raised", self)


def _report_unread(future: weakref.ref[CallFuture]) -> None:
    if text := _unread.pop(future, None):
        log.error("ringcoll: %s", text)


def report_unread_futures() -> None:
    """For the end of the program."""
    for future in list(_unread):
        _report_unread(future)


os.register_at_fork(after_in_child=_unread.clear)  # the parent reports them
