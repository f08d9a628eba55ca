"""Runs a ring's calls one at a time, in the order in which they were made.

A signal handler may raise wherever the main thread calls a function or loops. So each claim is made
inside a `try` whose `finally` gives it up without a call, and every wait looks again after a while,
in case the thread that should have woken it was interrupted.
"""

from __future__ import annotations

import time
from _thread import start_new_thread
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from typing import Any, TypeVar

from ringcoll._caller import deferred_sites
from ringcoll._runtime.callbacks import Origin, current_origin, origins, run_from
from ringcoll._runtime.future import CallFuture
from ringcoll._runtime.lock import Lock

Result = TypeVar("Result")
Task = Callable[[], Any]

_LOOK_AGAIN_SECONDS = 0.05
# Waking a thread costs more than a small call. While waiters run their own calls, the background
# thread is not woken, and looks this often instead.
_POLL_SECONDS = 0.001


class Place(CallFuture):
    """A place in the queue. With no task, a blocking call holds it."""

    thread = 0  # the one that is running it, or that waits to
    runner = 0  # the same, while it runs a task. csrc/py_dispatcher.c reads it.
    number = 0  # of its first call on the ring

    def __init__(
        self, queue: CallQueue, task: Task | None, site: str, only_call: str | None
    ) -> None:
        self.queue, self.task, self.site, self.only_call = queue, task, site, only_call
        self.submitter = current_origin() if origins else None
        self._condition, self._waiters = Lock(), []

    def result(self, timeout: float | None = None) -> Any:
        if timeout is None and self.only_call and self.task:
            self.queue.run_if_first(self, True)
        if self._state == "FINISHED" and self._exception is None:
            return self._result
        return super().result(timeout)

    def origin(self) -> Origin:
        return Origin(*self.queue.ring, self.number, self.site)

    def wait(self, timeout: float | None) -> bool:
        self.queue.wake()
        return super().wait(timeout)


class CallQueue:
    """`ring` is its name and members. `progress` counts the calls that other ranks know of.

    `on_failure` takes a failed task's place. It gets its `only_call`, its error, and the
    progress before it.
    """

    def __init__(
        self,
        entries: deque[Place],
        ring: tuple[str, list[int]],
        progress: Callable[[], int],
        on_failure: Callable[[str | None, BaseException, int], None],
    ) -> None:
        self.entries = entries  # the first stays until it has finished
        self.ring, self._progress, self._on_failure = ring, progress, on_failure
        self._claiming = Lock()
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._started = self._asleep = self._waiter_ran = self._stopped = False

    def submit(self, task: Task, site: str = "", only_call: str | None = None) -> Future[Any]:
        """Calls that `task` makes run in its place. If it does nothing but make `only_call`, the
        thread that waits for it may run it, and it may be started twice."""
        entry = Place(self, task, site, only_call)
        try:
            self.entries.append(entry)
        finally:
            if self._stopped or not self._started:  # a stopped queue's thread may have ended
                # Thread.start waits on a Condition. Nothing joins this thread at exit.
                self._started = True
                start_new_thread(self._serve, ())
            elif self._asleep:
                self._asleep = False
                self._signals.put(None)
        return entry

    def run(self, function: Callable[[], Result]) -> Result:
        """Call `function` in this thread, after the earlier calls and before the later ones."""
        entries, thread = self.entries, get_ident()
        own = Place(self, None, "", None)
        own.thread = thread
        try:
            entries.append(own)
            while (first := entries[0]) is not own:
                self._wait_for(first)
            return function()
        finally:
            own.thread = 0
            own.finish(entries)

    def runs_task_here(self) -> bool:
        return bool((first := self._first()) and first.runner == get_ident())

    def holds_this_thread(self) -> bool:
        """Whether it has a place already, so that `run` would wait for ever."""
        thread = get_ident()
        return bool(self.entries) and any(entry.thread == thread for entry in self.entries.copy())

    def drain(self) -> None:
        if self.entries and not self.holds_this_thread():
            self.run(lambda: None)

    def disown(self, error: Exception) -> None:
        """In a forked child, where no thread is left to run the calls."""
        while self.entries:
            entry = self.entries[0]
            entry._condition, entry._exception, entry.task = Lock(), error, None
            entry.finish(self.entries)
            entry.exception()  # it counts as read

    def wake(self) -> None:
        if self._signals.empty():
            self._signals.put(None)

    def stop(self) -> None:
        """The thread ends once the queue is empty."""
        self._stopped = True
        self.wake()

    def run_if_first(self, entry: Place, in_waiter: bool = False) -> bool:
        """False if it is not first, or another thread has it."""
        thread, claimed, entries = get_ident(), False, self.entries
        site = deferred_sites.get(thread)
        try:
            with self._claiming:
                if not entry.thread and self._first() is entry:
                    entry.thread, claimed = thread, True
            if claimed and entry.task:
                self._waiter_ran, before = in_waiter, self._progress()
                entry.runner, entry.number, deferred_sites[thread] = thread, before + 1, entry.site
                try:
                    if origins or entry.submitter:
                        entry._result = run_from(entry.submitter, entry.task)
                    else:
                        entry._result = entry.task()
                except BaseException as error:
                    entry._exception = error
                    try:
                        tell = partial(self._on_failure, entry.only_call)
                        run_from(entry.submitter, partial(tell, error, before))
                    except BaseException as later:
                        entry._exception = later
                        # Dropping the call on this rank alone would pair the next one wrongly, so
                        # an interrupted waiter leaves it to the background thread.
                        if in_waiter and self._progress() == before:
                            entry._exception = None
                            raise
                entry.task = None
            if claimed:
                entry.finish(entries)
        finally:
            if claimed:
                entry.thread, entry.runner, deferred_sites[thread] = 0, 0, site
            del entry  # or its exception would keep it alive through this frame, unreported
        return claimed

    def _first(self) -> Place | None:
        try:
            return self.entries[0] if self.entries else None
        except IndexError:  # another thread has just removed it
            return None

    def _wait_for(self, first: Place) -> None:
        if not (first.thread or first.task) and first is self._first():  # its owner was interrupted
            first.finish(self.entries)
        elif first.wait(_LOOK_AGAIN_SECONDS):
            time.sleep(0)  # so that its thread can take it off the queue

    def _serve(self) -> None:
        while not self._stopped or self.entries:
            first = self._first()
            if first and self.run_if_first(first):
                pass
            elif first and not self._waiter_ran:
                self._wait_for(first)
            else:
                first = None  # or an idle thread would keep its arrays alive
                polls, self._waiter_ran = self._waiter_ran, False
                self._asleep = not polls
                if polls or not (self.entries or self._stopped):
                    with suppress(Empty):
                        self._signals.get(timeout=_POLL_SECONDS if polls else None)
