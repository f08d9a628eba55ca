"""Where done-callbacks run, and which one each thread is in.

A future is done at a different moment on each rank, so its callback's calls have no fixed place
among the program's others. The ranks therefore compare the callback that each call comes from.
"""

import threading
from _thread import start_new_thread
from collections.abc import Callable
from queue import SimpleQueue
from threading import get_ident
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """The call whose callback this is."""

    ring: int  # as this process counts them
    call: int


# By thread. It is empty unless some thread is in a callback, or in a call submitted by one.
origins: dict[int, Origin | None] = {}


def current_origin() -> Origin | None:
    return origins.get(get_ident())


def run_from(origin: Origin | None, function: Callable[[], Any]) -> Any:
    thread = get_ident()
    if (outer := origins.get(thread)) == origin:
        return function()
    try:
        origins[thread] = origin
        return function()
    finally:
        origins[thread] = outer
        if outer is None:
            del origins[thread]


def tag_name(name: object, ring: int) -> object:
    """The name of a call that this thread makes on that ring."""
    if not (origin := current_origin()) or not isinstance(name, str | None):
        return name
    elsewhere = "" if origin.ring == ring else f" on ring {origin.ring}"
    tag = f"in a done-callback of call {origin.call}{elsewhere}"
    return tag if name is None else f"{name}, {tag}"


class _CallbackThread:
    """Callbacks run here, in turn, so that none can hold up or overtake a ring's calls."""

    def __init__(self) -> None:
        self.due: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._started = False

    def start(self) -> None:
        if not self._started:
            self._started = True
            start_new_thread(self._serve, ())

    def drain(self, seconds: float) -> None:
        if self._started:
            reached = threading.Event()
            self.due.put(reached.set)
            reached.wait(seconds)

    def _serve(self) -> None:
        while True:
            self.due.get()()


callback_thread = _CallbackThread()
