"""Where done-callbacks run, and which one each thread is in.

A future is done at a different moment on each rank, so its callback's calls have no fixed place
among the program's others. The ranks therefore compare the callback that each call comes from.
"""

import os
import threading
from _thread import start_new_thread
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from threading import get_ident
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """The call whose callback this is."""

    ring: str  # a name that the ring's members share
    members: list[int]
    call: int
    site: str


class TaggedName(str):
    """A call's name, with the callback that it comes from."""

    tag: str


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


def tag_name(name: object, members: list[int]) -> object:
    """The name of a call that this thread makes on a ring of these members."""
    if not (origin := current_origin()) or not isinstance(name, str | None):
        return name
    # Ranks may each have a ring of their own, such as a grid's rows. Those share no name.
    is_shared = set(members) <= set(origin.members)
    where = f"on ring {origin.ring}" if is_shared else f"at {os.path.basename(origin.site)}"
    tag = f"in a done-callback of call {origin.call} {where}"
    tagged = TaggedName(tag if name is None else f"{name}, {tag}")
    tagged.tag = tag
    return tagged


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
# A forked child has no such thread, and may need one for rings of its own.
os.register_at_fork(after_in_child=partial(_CallbackThread.__init__, callback_thread))
