"""Submitted calls. One that fails on this rank alone still takes its turn, to tell the others."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from ringcoll._arrays.staging import on_these_streams
from ringcoll._arrays.torch_tensors import in_this_grad_mode
from ringcoll._calls import snapshot
from ringcoll._calls.agreement import Refusal
from ringcoll._communicator import Communicator
from ringcoll._errors import RingError
from ringcoll._runtime.callbacks import Origin, current_origin, run_from


def submit_to(
    ring: Communicator,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    doing: str,
    is_one_call: bool,
) -> Future[Any]:
    """Unless it `is_one_call`, the function is the user's own, and may make any number."""
    task = None
    try:
        if is_one_call:
            task = snapshot.of_call(function, args, kwargs)
        else:
            task = partial(function, *args, **kwargs)
        task = on_these_streams(in_this_grad_mode(task))
        run = partial(_run, ring, task, doing, is_one_call, current_origin())
        return ring.submit(run, waiter_may_run=is_one_call)
    except BaseException as error:
        if task is None and is_one_call:
            with suppress(RingError):
                ring.submit(partial(_refuse, ring, Refusal.because(error, doing), doing))
        elif not isinstance(error, RingError):  # an interrupt: the call may or may not be queued
            ring.abandon(error)
        raise


def _run(
    ring: Communicator,
    task: Callable[[], Any],
    doing: str,
    is_one_call: bool,
    origin: Origin | None,
) -> Any:
    before = ring.calls()
    try:
        return run_from(origin, task)
    except BaseException as error:
        if not is_one_call:
            # There is no telling how many calls it has left out, unless every rank's has failed.
            if not _refuse(ring, Refusal.because(error, doing), doing):
                ring.abandon(error)
        elif ring.calls() == before:
            _refuse(ring, Refusal.because(error, doing), doing)
        raise


def _refuse(ring: Communicator, refusal: Refusal, doing: str) -> bool:
    with suppress(RingError):  # the ring is broken or closed, as its next call will say
        return ring.send_refusal(refusal, doing)
    return False
