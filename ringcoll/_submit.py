"""Submitted calls. One that fails on this rank alone still takes its turn, to tell the others."""

import sys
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
from ringcoll._errors import RingError, is_in_step, mark_in_step
from ringcoll._runtime.callbacks import Origin, current_origin, origins, run_from


def submit_to(
    ring: Communicator,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    doing: str,
    is_one_call: bool,
) -> Future[Any]:
    """Unless it `is_one_call`, the function is the user's own, and may make any number."""
    task: Callable[[], Any]
    if is_one_call:
        try:
            task = snapshot.of_call(function, args, kwargs)
        except BaseException as error:
            with suppress(RingError):
                refuse = partial(_refuse, ring, Refusal.because(error, doing), doing)
                ring.submit(partial(run_from, current_origin(), refuse))
            mark_in_step(error)
            raise
    else:
        task = partial(function, *args, **kwargs)
    if "torch" in sys.modules:
        task = on_these_streams(in_this_grad_mode(task))
    origin = current_origin() if origins else None
    return ring.submit(partial(_run, ring, task, doing, is_one_call, origin), is_one_call)


def _run(
    ring: Communicator,
    task: Callable[[], Any],
    doing: str,
    is_one_call: bool,
    origin: Origin | None,
) -> Any:
    before = ring.calls()
    try:
        return run_from(origin, task) if origin or origins else task()
    except BaseException as error:
        if is_one_call and ring.calls() == before:
            run_from(origin, partial(_refuse, ring, Refusal.because(error, doing), doing))
        elif not (is_one_call or is_in_step(error)):  # it may have left any number of calls out
            ring.abandon(error)
        raise


def _refuse(ring: Communicator, refusal: Refusal, doing: str) -> None:
    with suppress(RingError):  # the ring is broken or closed, as its next call will say
        ring.send_refusal(refusal, doing)
