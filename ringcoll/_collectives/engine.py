"""What stands behind a ring: every collective call comes through here."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

import numpy as np

from ringcoll._collectives import containers
from ringcoll._collectives.arguments import Arguments, is_grouped
from ringcoll._collectives.connect import connect
from ringcoll._collectives.jobs import JobCache
from ringcoll._collectives.protocol import Outcome, Protocol
from ringcoll._collectives.tensors import PYTHON_SCALARS, tensor_maker, wants_grad
from ringcoll._errors import RingError
from ringcoll._kernels.extension import native
from ringcoll._link import leaving
from ringcoll._link.library import load_mpi
from ringcoll._link.post import Post
from ringcoll._plan import Seat
from ringcoll._runtime.launcher import HELPER
from ringcoll._runtime.queue import REENTERED, CallQueue
from ringcoll._settings import read_settings

if TYPE_CHECKING:
    from mpi4py import MPI

# What a recording holds on to besides its own block: the job, its label and the makers.
_RECORDING_BYTES = 512
_HALF_WRITTEN = "An in-place or out= array may be half written."


@dataclass(frozen=True)
class Stats:
    """What one rank has done on one ring. Messages and bytes are those it sent."""

    calls: int
    messages: int
    bytes: int
    link: str
    kernels: str


class Engine:
    """`call` takes the fields of Arguments. It is the C replayer's, where there is one."""

    call: Callable[..., Any]

    def __init__(self, comm: MPI.Intracomm, given: Mapping[str, object], label: str) -> None:
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        link, settings = connect(comm, given, label)
        use_native = native is not None and settings.kernels == "auto"
        self._link = link
        self.settings = settings
        self.why_no_shm = link.why_no_shm
        self.topology = link.topology
        self._kernels = native.instruction_set() if use_native else "numpy"
        self._queue = CallQueue(link.watch.activity)
        self._inside = np.zeros(1, np.uint64)  # the thread that is in a call, or 0
        self._calls = 0
        self._replayer = None
        self.call = self._perform
        if use_native:
            self._replayer = native.Replayer(
                self._perform,
                link.run,
                self._recover,
                self._inside,
                self._queue.entries,
                link.shortcut,
            )
            self.call = self._replayer.call
        seat = Seat(self.rank, link.topology.order, link.segment_bytes, link.ride_bytes)
        self._jobs = JobCache(seat, use_native, self._forget_recordings)
        self._protocol = Protocol(link, self._jobs)
        self.post = Post(link.watch, settings, link.topology.crowded, self._abandon_between_calls)
        leaving.open_rings[link.watch] = self._stop
        leaving.backlogs[link.watch] = self.drain

    def communicator(self) -> MPI.Intracomm:
        self._link.watch.check_usable()
        return self._link.watch.comm

    def stats(self) -> Stats:
        calls = self._calls + (self._replayer.calls() if self._replayer else 0)
        return Stats(calls, *self._link.traffic(), self._link.name, self._kernels)

    def set_timeout(self, seconds: float) -> None:
        """For this rank alone."""
        timeout = read_settings({"timeout": seconds}).timeout
        self.settings = self.settings._replace(timeout=timeout)
        self._link.waiter.settings = self.post.settings = self.settings

    def submit(self, task: Callable[[], Any], waiter_may_run: bool = False) -> Future[Any]:
        """Run `task` in the ring's thread, after earlier calls and before later ones."""
        self._link.watch.check_usable()
        mpi = load_mpi()
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise RingError("background calls need MPI at thread level MULTIPLE, mpi4py's default")
        return self._queue.submit(task, waiter_may_run)

    def drain(self) -> None:
        self._queue.drain()

    def refuse(self, error: Exception, collective: str) -> Exception:
        """Take part in a call only to report `error`, which is returned for raising."""
        self._in_order(partial(self._guarded, self._protocol.refuse, error, collective))
        return error

    def close(self) -> None:
        """Calls that are still pending fail."""
        watch = self._link.watch
        if watch in leaving.open_rings:
            if self._inside[0] == get_ident():
                raise RingError(REENTERED)
            watch.refusal = watch.refusal or "this ring has been closed"
            self._drop_replayer()
            while self._inside[0]:
                time.sleep(0.001)
            self._link.close("closed the ring")
            self._jobs.clear()
            self._queue.stop()

    def _stop(self, reason: str | None) -> None:
        """The process is leaving for `reason`, or has just been forked."""
        if reason and not hasattr(sys, "last_value"):  # no uncaught exception
            self.drain()
        self._drop_replayer()
        if reason is None:
            self._link.watch.refusal = HELPER
            del leaving.open_rings[self._link.watch]
            return
        if in_use := bool(self._inside[0]):
            self._link.abandon(RingError(f"its own end: it {reason}"))
        self._link.close(reason, in_use=in_use)

    def _drop_replayer(self) -> None:
        """It refers back to this engine, and the cycle collector cannot see that."""
        self._calls = self.stats().calls
        self._replayer, self.call = None, self._perform

    def _perform(self, *fields: Any) -> Any:
        x, out, collective = fields[:3]
        # Scalars and dicts come back as arrays and lists, which the replayer knows.
        if type(x) in PYTHON_SCALARS and out is None and not is_grouped(collective):
            result = self.call(np.array(x), *fields[1:])
            return result if result.ndim else result.item()
        arguments = Arguments(*fields)
        if isinstance(x, Mapping) and is_grouped(collective):
            return self._perform_dict(arguments)
        if wants_grad(x if isinstance(x, list | tuple) and is_grouped(collective) else [x]):
            from ringcoll._collectives import gradients

            if gradients.is_differentiable(arguments):
                return gradients.track(self.call, arguments, self.size)
        return self._in_order(partial(self._settle, arguments, disputed=False))

    def _in_order(self, step: Callable[[], Any]) -> Any:
        inside, thread = self._inside.data, get_ident()
        if inside[0] == thread:
            raise RingError(REENTERED)
        self._link.watch.check_usable()

        def enter() -> Any:
            while inside[0]:  # a repeat in another thread, which did not queue
                time.sleep(0.001)
            try:
                inside[0] = thread
                self._calls += 1
                return step()
            finally:
                inside[0] = 0

        return self._queue.run(enter)

    def _perform_dict(self, arguments: Arguments) -> Any:
        xs, out = arguments.x, arguments.out
        try:
            keys, texts = containers.flatten(xs, out)
            inputs = [xs[key] for key in keys]
            outputs = None if out is None else [out[key] for key in keys]
        except Exception as error:
            raise self.refuse(error, arguments.collective) from None
        results = self.call(*arguments._replace(x=inputs, out=outputs, keys=texts))
        return containers.refill_dict(xs, keys, results) if out is None else out

    def _recover(self, fields: tuple[Any, ...], error: BaseException | None) -> Any:
        """Finish a replayed call in which the ranks disagreed, or `error` was raised."""
        if error is None:
            return self._settle(Arguments(*fields), disputed=True)
        self._abandon(error)
        raise error

    def _settle(self, arguments: Arguments, disputed: bool) -> Any:
        outcome = self._guarded(self._protocol.perform, arguments, disputed)
        if isinstance(outcome, Exception):
            raise outcome
        if arguments.out is not None:
            results = arguments.out
        elif is_grouped(arguments.collective):
            results = containers.refill_sequence(arguments.x, outcome.results)
        else:
            (results,) = outcome.results
        self._record(arguments, results, outcome)
        return results

    def _guarded(self, step: Callable[..., Outcome | Exception], *args: Any) -> Outcome | Exception:
        self._link.watch.check_usable()
        try:
            return step(*args)
        except BaseException as error:
            self._abandon(error)
            raise

    def _abandon(self, error: BaseException) -> None:
        self._jobs.clear()
        self._link.abandon(error)
        if isinstance(error, RingError):
            outputs = _HALF_WRITTEN if self._link.transferring else "No output has been written."
            error.args = (f"{error}. {outputs}",)

    def _abandon_between_calls(self, error: BaseException) -> None:
        """No turn is held, so the recordings may be in use and cannot be cleared."""
        self._drop_replayer()
        self._link.abandon(error)

    def _record(self, arguments: Arguments, results: object, outcome: Outcome) -> None:
        if not self._replayer or not outcome.repeatable:
            return
        compiled, job = outcome.repeatable
        x, _, collective, _, axis, sizes, root, *_ = arguments
        # The replayer takes any list for a group, and cannot tell that an option has been changed.
        if isinstance(x, list | tuple) != is_grouped(collective):
            return
        if not {type(axis), type(sizes), type(root)} <= {int, str, type(None)}:
            return
        if isinstance(compiled.program, native.Program):
            makers = list(map(tensor_maker, outcome.call.inputs, compiled.plan.shapes))
            size = self._replayer.record(arguments, results, job, compiled.program, makers)
            self._jobs.charge(size and 2 * size + _RECORDING_BYTES)

    def _forget_recordings(self) -> None:
        if self._replayer:
            self._replayer.forget()
