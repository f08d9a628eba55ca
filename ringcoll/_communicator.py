"""What stands behind a ring. Every call, from the functions and the front ends, comes in here."""

import math
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any, TypeVar

import numpy as np

from ringcoll._algorithms.choose import Chooser
from ringcoll._arrays.elements import Array, unpickle_each
from ringcoll._calls.agreement import Refusal
from ringcoll._calls.describe import Arguments
from ringcoll._calls.dispatcher import Dispatcher
from ringcoll._calls.empty import make_empty
from ringcoll._calls.functions import EMPTY, SHARE, Function
from ringcoll._calls.plain import PlainPlans
from ringcoll._calls.plan import Planner
from ringcoll._calls.run import Outcome, Refused, Runner
from ringcoll._calls.settings import agree_on_settings
from ringcoll._errors import CALL_RESET, RingError, is_in_step, mark_in_step
from ringcoll._extension import native
from ringcoll._health.deadlines import Activity
from ringcoll._health.harness import ended_ranks
from ringcoll._health.life import BROKEN, CLOSED, CLOSING, INHERITED, OPEN, Life, open_rings
from ringcoll._health.monitor import Monitor
from ringcoll._health.notices import Broken
from ringcoll._runtime import callbacks
from ringcoll._runtime.launcher import HELPER
from ringcoll._runtime.leak import keep_forever
from ringcoll._runtime.queue import CallQueue, Place, Task
from ringcoll._settings import Settings, read_settings
from ringcoll._trace.recorder import recorder
from ringcoll._transport.connection import Connection
from ringcoll._transport.interfaces import Rendezvous
from ringcoll._transport.transport import Transport

_HALF_WRITTEN = "An in-place or out= array may be half written."
_REENTERED = "this thread is already inside a call on this ring (is this a signal handler?)"
# For another thread to notice that its call cannot go on, before MPI is finalized under it.
_STOPPING_SECONDS = 1.0

Result = TypeVar("Result")


@dataclass(frozen=True)
class Stats:
    """What one rank has done on one ring. Messages and bytes are those it sent, and `wait_seconds`
    is the time that it spent waiting for other ranks to arrive."""

    calls: int
    messages: int
    bytes: int
    link: str
    kernels: str
    wait_seconds: float = 0.0


class Communicator:
    """`call(function, x, out, name, **options)` makes a call. It is the dispatcher's method."""

    def __init__(self, rendezvous: Rendezvous, given: Mapping[str, object], label: str) -> None:
        self.rank, self.size, self.life = rendezvous.rank, rendezvous.ranks, Life()
        self._allows_threads = rendezvous.allows_threads
        proposed = recorder.identify(rendezvous.members, self.rank)
        agree = partial(agree_on_settings, rendezvous, given, label, proposed.name)
        notices, settings, self.name = recorder.record(proposed, 0, f"new ring for {label}", agree)
        self._id = recorder.adopt(proposed, self.name)
        ended = partial(ended_ranks, rendezvous.members, self.name)
        self.monitor = Monitor(notices, self.life, self._activity, ended)
        self.connection = connection = Connection(rendezvous, self.monitor, settings)
        self.topology = connection.topology
        self._transport = transport = Transport(rendezvous, connection, self.monitor)
        use_native = native is not None and settings.kernels == "auto"
        self._kernels = native.instruction_set() if use_native else "numpy"
        chooser = Chooser(connection.position, connection.limits, connection.on_host)
        self.planner = Planner(chooser, use_native)
        self._runner = Runner(transport, self.planner, self._differentiate)
        entries: deque[Place] = deque()
        steps = self._in_order, self.abandon, self._runner
        self._dispatcher: Dispatcher
        if use_native:
            detours = entries, self.life.refusals, recorder.sinks, callbacks.origins
            ways = transport.transfer, transport.single_host_memory, transport.for_c
            plans = PlainPlans(self.planner)
            self._dispatcher = native.Dispatcher(*steps, *detours, plans, Arguments, *ways)
        else:
            self._dispatcher = Dispatcher(*steps)
        self.call: Callable[..., Any] = self._dispatcher.call
        self.calls: Callable[[], int] = partial(getattr, self._dispatcher, "calls")
        self._queue = CallQueue(entries, self._id, self.calls, self._task_failed)
        open_rings[self.life] = self

    @property
    def settings(self) -> Settings:
        return self.connection.waiter.settings

    @property
    def is_open(self) -> bool:
        return not self.life.refusals

    @property
    def is_busy(self) -> bool:
        """Whether a call is running, or waits for its turn."""
        return bool(self._queue.entries or self._dispatcher.inside)

    def stats(self) -> Stats:
        messages, sent, waited = self._transport.traffic()
        return Stats(self.calls(), messages, sent, self.connection.link, self._kernels, waited)

    def set_timeout(self, seconds: float) -> None:
        """For this rank alone."""
        timeout = read_settings({"timeout": seconds}).timeout
        self.connection.waiter.settings = self.settings._replace(timeout=timeout)

    def submit(self, task: Task, site: str = "", only_call: str | None = None) -> Future[Any]:
        """Run `task` in the ring's thread, after earlier calls and before later ones."""
        if self.life.refusals or not self._allows_threads:
            self.life.check_open()
            raise RingError("background calls need MPI at thread level MULTIPLE, mpi4py's default")
        return self._queue.submit(task, site, only_call)

    def drain(self) -> None:
        self._queue.drain()

    def refuse(self, error: Exception, doing: str) -> Exception:
        """Take part in a call only to report `error`, which is returned for raising."""
        self._send_refusal(Refusal.because(error, doing), doing)
        mark_in_step(error)
        return error

    def refuse_later(self, error: BaseException, doing: str) -> None:
        """The same, in the background if it can be, for a call that has failed before it began."""
        if is_in_step(error):
            return
        refuse = partial(self._refuse_quietly, Refusal.because(error, doing), doing)
        if self._queue.runs_task_here() or not self._allows_threads:
            refuse()
        else:
            with suppress(RingError):  # the ring is broken or closed, as its next call will say
                self.submit(refuse)
        mark_in_step(error)

    def perform(self, doing: str, task: Callable[..., Result], *args: Any) -> Result:
        """Run a front end's `task`, which makes a call and does work of its own around that.

        If that work fails before the call, the others' call fails too. If it fails afterwards, it
        is too late for that, and the ring breaks.
        """
        before = None
        try:
            if self._queue.entries and not self._queue.runs_task_here():
                self.drain()  # its own work may read what earlier calls write
            before = self._dispatcher.calls
            return task(*args)
        except BaseException as error:
            if is_in_step(error) or self.life.refusals:
                pass
            elif isinstance(error, Exception) and self._dispatcher.calls == before:
                self._refuse_quietly(Refusal.because(error, doing), doing)
            else:
                self.abandon(error)
            mark_in_step(error)
            raise

    def abandon(self, error: BaseException) -> None:
        """`error` has cut a call short on this rank alone. The calls before it still finish."""
        if self._dispatcher.inside == get_ident():
            transferring = self._activity().transferring
            self.give_up(error)
            self._transport.release_arrays()
            if isinstance(error, RingError):
                outputs = _HALF_WRITTEN if transferring else "No output has been written."
                error.args = (f"{error}. {outputs}",)
        elif self._queue.entries and self._allows_threads and not self._queue.runs_task_here():
            self._queue.submit(partial(self.give_up, error))
        else:
            self.give_up(error)

    def abandon_unless_told(self, error: BaseException) -> None:
        if not (is_in_step(error) or isinstance(error, RingError)):
            self.abandon(error)

    def share(
        self, value: object, name: str | None = None, function: Function = SHARE
    ) -> list[Any]:
        """Every rank's `value`."""
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        pickles, sizes = self.call(function, own, None, name, return_sizes=True)
        return unpickle_each(pickles, sizes)

    def empty(self, shape: Any, dtype: Any, per: Any) -> Array:
        share, refuse = partial(self.share, function=EMPTY), partial(self.refuse, doing=EMPTY.name)
        try:
            return make_empty(self.connection, share, refuse, shape, dtype, per)
        except BaseException as error:
            self.abandon_unless_told(error)  # it came between two of the exchanges
            raise

    def give_up(self, error: BaseException) -> None:
        """Break the ring at once, and tell the other ranks."""
        closed = Broken(False, f"rank {self.rank} closed the ring", [self.rank])
        self._break(closed if self.life.state is CLOSING else self.monitor.blame(error))

    def break_because(self, reason: str) -> None:
        """`reason` follows "rank 3"."""
        self._break(Broken.by_leaving({self.rank: reason}))

    def halt(self, reason: str) -> None:
        """The same, but it returns only when all pending calls have failed."""
        if self._dispatcher.inside == get_ident() or self._queue.holds_this_thread():
            raise RingError(_REENTERED)
        if self.life.state not in (OPEN, BROKEN):
            raise self.life.error()
        self.break_because(reason)
        self.drain()
        self._wait_for_other_thread()

    def close(self, reason: str = "closed the ring") -> None:
        """Calls that are still pending fail."""
        if self._dispatcher.inside == get_ident() and self.life in open_rings:
            raise RingError(_REENTERED)
        if self.life.move(CLOSING, "this ring has been closed"):
            self._wait_for_other_thread()
            self._leave(reason)
            self._queue.stop()

    def stop(self, reason: str) -> None:
        """The process is leaving."""
        if not hasattr(sys, "last_value"):  # no uncaught exception
            self.drain()
        if self._dispatcher.inside:
            self.give_up(RingError(f"its own end: it {reason}"))
            self._wait_for_other_thread(_STOPPING_SECONDS)
        self.life.move(CLOSING, f"this ring has been closed: this rank {reason}")
        self._leave(reason, in_use=bool(self._dispatcher.inside))

    def inherit(self) -> None:
        """In a forked child, which must leave the parent's ring alone."""
        self.life.move(INHERITED, HELPER)
        self._queue.disown(RingError(HELPER))
        del open_rings[self.life]

    def _break(self, news: Broken) -> None:
        life = self.life
        if life.state in (OPEN, CLOSING) and not life.broken:
            refusal = f"this ring is broken and takes no more calls: {news.reason}. {CALL_RESET}"
            life.move(BROKEN, refusal)
            life.broken = news
            self.monitor.announce(news, in_call=bool(self._dispatcher.inside))

    def _send_refusal(self, refusal: Refusal, doing: str) -> None:
        with suppress(Refused):
            self.call(Function(doing, None), refusal, None, None)

    def _refuse_quietly(self, refusal: Refusal, doing: str) -> None:
        with suppress(RingError):
            self._send_refusal(refusal, doing)

    def _task_failed(self, only_call: str | None, error: BaseException, calls_before: int) -> None:
        """One that fails on this rank alone still takes its turn, to tell the others."""
        if only_call and self.calls() == calls_before:
            self._refuse_quietly(Refusal.because(error, only_call), only_call)
        elif not (only_call or is_in_step(error)):  # it may have left any number of calls out
            self.abandon(error)

    def _leave(self, reason: str, in_use: bool = False) -> None:
        """`in_use` means that another thread is inside a call, and still needs the buffers."""
        open_rings.pop(self.life, None)
        if self.life.move(CLOSED, ""):
            if in_use:
                keep_forever(self._transport)
            else:
                self._transport.close()
            self.monitor.leave(reason)

    def _in_order(self, arguments: Arguments) -> Outcome:
        """The way in for a call that C cannot start at once, and for every call without C."""
        if self.life.refusals:
            return Outcome(error=self.life.error())
        if self._dispatcher.inside != get_ident():
            if self._queue.runs_task_here():
                return self._enter(arguments)
            if not self._queue.holds_this_thread():
                return self._queue.run(partial(self._enter, arguments))
        return Outcome(error=RingError(_REENTERED))

    def _enter(self, arguments: Arguments) -> Outcome:
        dispatcher, (function, x, out, name, options) = self._dispatcher, arguments
        if dispatcher.inside:  # a call in another thread, which did not need to queue
            self._wait_for_other_thread()
        if self.life.refusals:
            return Outcome(error=self.life.error())
        tagged = callbacks.tag_name(name, self._id.members) if callbacks.origins else name
        before = dispatcher.calls
        try:
            if not recorder.sinks:
                return Outcome(dispatcher.enter(function, x, out, tagged, **options))
            call = partial(dispatcher.enter, function, x, out, tagged, **options)
            return Outcome(
                recorder.record(self._id, before + 1, function.label(name), call, self._waited)
            )
        except BaseException as error:
            if dispatcher.calls == before:
                raise
            mark_in_step(error)  # or else the dispatcher has broken the ring
            return Outcome(error=error)

    def _wait_for_other_thread(self, seconds: float = math.inf) -> None:
        while self._dispatcher.inside and (seconds := seconds - 0.001) > 0:
            time.sleep(0.001)

    def _waited(self) -> float:
        return self._transport.traffic().waited_seconds

    def _differentiate(self, arguments: Arguments) -> Outcome:
        from ringcoll._calls.gradients import Differentiator  # which imports torch

        return Differentiator(self._runner, self.call, self.size).track(arguments)

    def _activity(self) -> Activity:
        function = self._dispatcher.function
        return self._transport.activity(
            function.label(self._dispatcher.name) if function else "no call"
        )
