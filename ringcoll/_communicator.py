"""What stands behind a ring. Every call, from the functions and the front ends, comes in here."""

from __future__ import annotations

import math
import pickle
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

import numpy as np

from ringcoll._algorithms.choose import Chooser
from ringcoll._arrays.elements import Array
from ringcoll._calls.agreement import Refusal
from ringcoll._calls.describe import Arguments
from ringcoll._calls.dispatcher import Dispatcher
from ringcoll._calls.functions import EMPTY, Function
from ringcoll._calls.options import read_empty
from ringcoll._calls.plain import PlainPlans
from ringcoll._calls.plan import Planner
from ringcoll._calls.run import Outcome, Refused, Runner
from ringcoll._calls.settings import agree_on_settings
from ringcoll._errors import RingError, mark_in_step
from ringcoll._extension import native
from ringcoll._health import departures
from ringcoll._runtime import callbacks
from ringcoll._runtime.launcher import HELPER
from ringcoll._runtime.mpi import allows_threads
from ringcoll._runtime.queue import CallQueue
from ringcoll._settings import read_settings
from ringcoll._trace.recorder import recorder
from ringcoll._transport.bootstrap import Bootstrap
from ringcoll._transport.connection import Connection
from ringcoll._transport.messages import Messages
from ringcoll._transport.shared_arrays import shared_array
from ringcoll._transport.transport import Transport

if TYPE_CHECKING:
    from mpi4py import MPI

_HALF_WRITTEN = "An in-place or out= array may be half written."
_REENTERED = "this thread is already inside a call on this ring (is this a signal handler?)"
# For another thread to notice that its call cannot go on, before MPI is finalized under it.
_STOPPING_SECONDS = 1.0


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
    """`call(function, x, out, name, **options)` makes a call; _calls/executor.py has its steps."""

    call: Callable[..., Any]

    def __init__(self, comm: MPI.Intracomm, given: Mapping[str, object], label: str) -> None:
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._id = recorder.identify(comm)
        agree = partial(agree_on_settings, given, partial(Bootstrap, comm, label=label))
        bootstrap, self.settings = recorder.record(self._id, 0, f"new ring for {label}", agree)
        self.connection = connection = Connection(bootstrap, self.settings)
        self.topology, self._monitor = connection.topology, connection.monitor
        self._transport = transport = Transport(connection, self._label)
        use_native = native is not None and self.settings.kernels == "auto"
        self._kernels = native.instruction_set() if use_native else "numpy"
        planner = Planner(Chooser(connection.position, connection.limits), use_native)
        self._runner = Runner(transport, planner, self._differentiate)
        self._queue = CallQueue(self._id, self.calls)
        self._allows_threads = allows_threads()
        # A traced call is timed from its own turn, and a callback's is told from others by name.
        reasons_to_queue = self._queue.entries, recorder.sinks, callbacks.origins
        steps = self._in_order, self.abandon, self._runner
        ways = transport.run, transport.open, transport.whole_memory
        self._dispatcher: Dispatcher = (
            native.Dispatcher(*steps, reasons_to_queue, PlainPlans(planner), Arguments, *ways)
            if use_native
            else Dispatcher(*steps)
        )
        self.call = self._dispatcher.call
        self.messages = Messages(self._monitor, self.settings, self.topology.crowded, self._break)
        departures.open_rings[self._monitor] = self._stop
        departures.backlogs[self._monitor] = self.drain

    def mpi_comm(self) -> MPI.Intracomm:
        self._monitor.check_usable()
        return self._monitor.comm

    def calls(self) -> int:
        return self._dispatcher.calls

    def stats(self) -> Stats:
        messages, sent, waited = self._transport.traffic()
        return Stats(self.calls(), messages, sent, self.connection.link, self._kernels, waited)

    def set_timeout(self, seconds: float) -> None:
        """For this rank alone."""
        timeout = read_settings({"timeout": seconds}).timeout
        self.settings = self.settings._replace(timeout=timeout)
        self.connection.waiter.settings = self.messages.settings = self.settings

    def submit(self, task: Callable[[], Any], waiter_may_run: bool = False) -> Future[Any]:
        """Run `task` in the ring's thread, after earlier calls and before later ones."""
        if self._monitor.refusal or not self._allows_threads:
            self._monitor.check_usable()
            raise RingError("background calls need MPI at thread level MULTIPLE, mpi4py's default")
        return self._queue.submit(task, waiter_may_run)

    def drain(self) -> None:
        self._queue.drain()

    def refuse(self, error: Exception, doing: str) -> Exception:
        """Take part in a call only to report `error`, which is returned for raising."""
        self.send_refusal(Refusal.because(error, doing), doing)
        return error

    def send_refusal(self, refusal: Refusal, doing: str) -> None:
        with suppress(Refused):
            self.call(Function(doing, None), refusal, None, None)

    def abandon(self, error: BaseException) -> None:
        """`error` has cut a call short on this rank alone. The calls before it still finish."""
        if self._dispatcher.inside == get_ident():
            transferring = self._monitor.activity()[2]
            self._break(error)
            self._transport.release_arrays()
            if isinstance(error, RingError):
                outputs = _HALF_WRITTEN if transferring else "No output has been written."
                error.args = (f"{error}. {outputs}",)
        elif self._queue.entries and self._allows_threads and not self._queue.runs_task_here():
            self._queue.submit(partial(self._break, error))
        else:
            self._break(error)

    def empty(self, shape: Any, dtype: Any) -> Array:
        memory = self._transport.whole_memory
        try:
            shape, dtype = read_empty(shape, dtype)
            private = None if memory else np.empty(shape, dtype)
        except Exception as error:
            raise self.refuse(error, EMPTY.name) from None
        except BaseException as error:
            self.abandon(error)
            raise
        try:
            if memory:
                return shared_array(memory, self._share, self.rank, shape, dtype)
            self._share(None)
        except BaseException as error:
            if not isinstance(error, RingError):  # it came between two of the exchanges
                self.abandon(error)
            raise
        assert private is not None
        return private

    def close(self) -> None:
        """Calls that are still pending fail."""
        if self._monitor in departures.open_rings:
            if self._dispatcher.inside == get_ident():
                raise RingError(_REENTERED)
            self._monitor.refusal = self._monitor.refusal or "this ring has been closed"
            self._take_no_more_calls()
            self._wait_for_other_thread()
            self._leave("closed the ring")
            self._queue.stop()

    def _share(self, value: object) -> list[Any]:
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        pickles, sizes = self.call(EMPTY, own, None, None, axis=0, return_sizes=True)
        return [
            pickle.loads(each.data) for each in np.split(pickles, np.cumsum(sizes[:-1], dtype=int))
        ]

    def _in_order(self, arguments: Arguments) -> Outcome:
        """The way in while there is a reason to queue."""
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
        if self._monitor.refusal:
            return Outcome(error=self._monitor.refusal_error())
        tagged = callbacks.tag_name(name, self._id.members) if callbacks.origins else name
        before = dispatcher.calls
        try:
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
        from ringcoll._calls.gradients import Gradients  # which imports torch

        def call(*args: Any, **options: Any) -> Any:
            return self.call(*args, **options)

        return Gradients(self._runner, call, self.size).track(arguments)

    def _label(self) -> str:
        function = self._dispatcher.function
        return function.label(self._dispatcher.name) if function else "no call"

    def _break(self, error: BaseException) -> None:
        if self._monitor in departures.open_rings:
            self._monitor.abandon(error, in_call=bool(self._dispatcher.inside))
        self._take_no_more_calls()

    def _take_no_more_calls(self) -> None:
        self.call = lambda *args, **options: self._monitor.check_usable()

    def _stop(self, reason: str | None) -> None:
        """The process is leaving for `reason`, or has just been forked."""
        if reason is None:
            self._monitor.refusal = HELPER
            self._queue.disown(RingError(HELPER))
            del departures.open_rings[self._monitor], departures.backlogs[self._monitor]
        else:
            if not hasattr(sys, "last_value"):  # no uncaught exception
                self.drain()
            if self._dispatcher.inside:
                self._monitor.abandon(RingError(f"its own end: it {reason}"))
                self._wait_for_other_thread(_STOPPING_SECONDS)
            self._leave(reason, bool(self._dispatcher.inside))
        self._take_no_more_calls()

    def _leave(self, reason: str, in_use: bool = False) -> None:
        departures.backlogs.pop(self._monitor, None)
        if departures.open_rings.pop(self._monitor, None):
            self._transport.close(reason, in_use)
