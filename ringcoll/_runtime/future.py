"""The future of a submitted call."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from ringcoll._errors import log, summarize
from ringcoll._runtime.callbacks import Origin, callback_thread, run_from

Callback = Callable[[Future[Any]], object]

# What to say of each failed future, unless the program reads it before it is dropped.
_unread: dict[weakref.ref[CallFuture], str] = {}


class _Sleeper(SimpleQueue[Any]):
    """One of a future's waiters, as concurrent.futures.wait has them."""

    add_result = add_exception = SimpleQueue.put


class CallFuture(Future[Any]):
    """A Future that stays sound if a signal handler raises in the middle of any of its methods.

    Future's own Condition is written in Python, and is left locked by a KeyboardInterrupt at the
    wrong moment. So this uses a bare lock, under the names that concurrent.futures.wait reads.
    It is running from the start: cancelling on one rank would leave the others waiting.
    """

    _result: Any = None
    _exception: BaseException | None = None
    _state = "RUNNING"
    _condition: Any
    _waiters: list[Any]
    _callbacks: tuple[Callback, ...] = ()
    site: str  # where the call was submitted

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
        sleeper = _Sleeper()
        seconds = None if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        try:
            self._waiters.append(sleeper)
            if self._state != "FINISHED":
                with suppress(Empty):
                    sleeper.get(timeout=seconds)
        finally:
            with suppress(ValueError):  # with no lock, which the program may have left held
                self._waiters.remove(sleeper)
        return self._state == "FINISHED"

    def origin(self) -> Origin:
        """Of the calls that its callbacks make."""
        raise NotImplementedError

    def add_done_callback(self, fn: Callback) -> None:
        callback_thread.start()
        with self._condition:
            if self._state != "FINISHED" or self._callbacks:  # it must not overtake those
                self._callbacks += (fn,)
                return
        self._invoke(fn, Exception)

    def finish(self, queue: deque[Any]) -> None:
        """Publish the result or the exception, and leave the queue. It may be called again."""
        with self._condition:
            if self._state != "FINISHED":
                if self._exception is not None:
                    _unread[weakref.ref(self, _report_unread)] = (
                        f"the call submitted at {self.site} failed, and nothing read its future: "
                        f"{summarize(self._exception)}"
                    )
                self._state = "FINISHED"
            for waiter in self._waiters[:]:
                (waiter.add_result if self._exception is None else waiter.add_exception)(self)
            if self._callbacks:
                callback_thread.due.put(self._run_callbacks)
            if self in queue:
                queue.remove(self)

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._invoke(self._callbacks[0], BaseException)
            with self._condition:
                self._callbacks = self._callbacks[1:]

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
