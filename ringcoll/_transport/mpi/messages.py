"""Messages between two ranks of a ring, outside its collectives, with the same deadlines."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ringcoll._arrays.elements import Array
from ringcoll._errors import MismatchError, RingError, name_ranks
from ringcoll._health.deadlines import Activity, Pollable, Waiter
from ringcoll._health.monitor import Monitor
from ringcoll._health.notices import Broken
from ringcoll._runtime.leak import keep_forever
from ringcoll._transport.mpi import inbox
from ringcoll._transport.mpi.library import MessageTag, load_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

_LABEL_BYTES = 64
# What a rank sent before it left may still be on its way.
_LAST_MESSAGE_SECONDS = 0.5
# MPI moves a message only inside an MPI call, so the progress thread makes one this often.
_PROGRESS_SECONDS = 0.002


class Messages:
    """A message is a label that says what it holds, then the bytes. Both ends use a copy."""

    def __init__(
        self,
        comm: MPI.Intracomm,
        monitor: Monitor,
        waiter: Waiter,
        give_up: Callable[[BaseException], None],
    ) -> None:
        self._comm, self.monitor, self.waiter, self.give_up = comm, monitor, waiter, give_up
        # MPI needs their buffers even if the caller drops them.
        self.unfinished: set[Delivery] = set()
        self._progressing = False

    def send(
        self,
        data: Array,
        contents: str,
        target: int,
        tag: int,
        on_end: Callable[[], None] | None = None,
    ) -> Delivery:
        message = np.concatenate([np.frombuffer(_label(contents), np.uint8), data])
        request = self._comm.Isend(message, target, self._tag(tag, target))
        return self._start(Delivery(self, "send", {target: request}, on_end=on_end))

    def receive(
        self,
        contents: str,
        source: int | None,
        tag: int,
        store: Callable[[Array], None],
        on_end: Callable[[], None] | None = None,
    ) -> Delivery:
        """`store` gets the bytes, if they are the `contents` expected."""
        receive = inbox.Receive(self._comm, source, self._tag(tag, source))

        def unwrap() -> int:
            sender, label = receive.source, receive.message[:_LABEL_BYTES].tobytes()
            assert sender is not None
            if label != _label(contents):
                sent = label.decode().strip()
                raise MismatchError(
                    f"recv expected {contents}, but rank {sender} sent {sent}", [sender]
                )
            store(receive.message[_LABEL_BYTES:])
            return sender

        return self._start(Delivery(self, "recv", {source: receive}, unwrap, on_end))

    def greet(self, ranks: list[int], label: str, timeout: float | None) -> None:
        """Return once all these ranks have called this."""
        comm, others = self._comm, [rank for rank in ranks if rank != self.monitor.rank]
        sends = Delivery(self, label, {r: comm.Isend(b"", r, MessageTag.GREETING) for r in others})
        Delivery(
            self, label, {r: comm.Irecv(bytearray(), r, MessageTag.GREETING) for r in others}
        ).wait(timeout)
        sends.wait(timeout)

    def _tag(self, tag: int, peer: int | None) -> int:
        self.monitor.life.check_open()
        if peer is not None and not 0 <= peer < self.monitor.ranks:
            raise ValueError(f"{peer} is not one of the {self.monitor.ranks} ranks")
        mpi = load_mpi()
        most = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB) - MessageTag.FIRST_FREE
        if not 0 <= tag <= most:
            raise ValueError(f"tag must be between 0 and {most}, not {tag}")
        return MessageTag.FIRST_FREE + tag

    def _start(self, delivery: Delivery) -> Delivery:
        mpi = load_mpi()
        with inbox.lock:
            self.unfinished.add(delivery)
            delivery.advance()
            needed = self.unfinished and not self._progressing
            # At a lower thread level, messages move only while this rank waits in ringcoll.
            if needed and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
                threading.Thread(
                    target=self._progress, name="ringcoll-messages", daemon=True
                ).start()
                self._progressing = True
        return delivery

    def _progress(self) -> None:
        """Move messages while the program is busy elsewhere, until none is left."""
        while True:
            time.sleep(_PROGRESS_SECONDS)
            with inbox.lock:
                if self.monitor.life.refusals and self.unfinished:
                    keep_forever(self.unfinished)
                if self.monitor.life.refusals or not self.unfinished:
                    self._progressing = False
                    return
                inbox.match_receives()
                for delivery in list(self.unfinished):
                    delivery.advance()


class Delivery:
    """Requests in flight, by peer. To a Waiter it is both the request and the observer."""

    def __init__(
        self,
        messages: Messages,
        label: str,
        requests: dict[int | None, Pollable],
        unwrap: Callable[[], int] | None = None,  # it returns the sender
        on_end: Callable[[], None] | None = None,  # it runs in any thread, and must not block
    ) -> None:
        self._messages = messages
        self._label = label
        self._requests = requests
        self._unwrap = unwrap
        self._on_end = on_end
        self._deserted_at = math.inf
        self._ended = False
        self.error: BaseException | None = None
        self.ranks = messages.monitor.ranks
        self.source = -1

    def wait(self, timeout: float | None = None) -> None:
        settings = self._messages.waiter.settings
        settings = settings._replace(timeout=timeout) if timeout else settings
        try:
            Waiter(self, settings, self._messages.waiter.progress).wait(self, None)
        except BaseException as error:
            self._give_up(error)
            raise

    def has_ended(self) -> bool:
        """Well or badly. It does not wait."""
        try:
            if not self.Test():
                self.check(None)
        except Exception as error:
            self._give_up(error)
        return self._ended

    def Test(self) -> bool:
        with inbox.lock:
            if not self._ended:
                inbox.match_receives()
                self.advance()
        if self.error:
            raise self.error
        return self._ended

    def advance(self) -> None:
        """Call it with the inbox's lock. An error is kept for whoever waits."""
        try:
            for peer, request in list(self._requests.items()):
                if request.Test():
                    del self._requests[peer]
            if not self._requests:
                if self._unwrap:
                    self.source = self._unwrap()
                self._end(None)
        except load_mpi().Exception as error:
            self._end(RingError(f"{self._label} failed: {error}", self.absent(None)))
        except Exception as error:
            self._end(error)

    def _give_up(self, error: BaseException) -> None:
        with inbox.lock:
            if not self._ended:
                self._end(error)
        # A message that comes late would be taken for the next one.
        if self._requests and not self._messages.monitor.life.refusals:
            self._messages.give_up(error)

    def _end(self, error: BaseException | None) -> None:
        if self._requests:
            keep_forever(self._requests)
        self.error, self._ended, self._unwrap = error, True, None
        self._messages.unfinished.discard(self)
        if self._on_end:
            self._on_end()

    def activity(self) -> Activity:
        return Activity(0, f"{self._label} with {name_ranks(self.absent(None))}")

    def check(self, peer: int | None) -> None:
        monitor, awaited = self._messages.monitor, self.absent(None)
        monitor.life.check_open()
        monitor.listen()
        gone = {rank: monitor.left[rank].reason for rank in awaited if rank in monitor.left}
        if gone and (None not in self._requests or len(gone) == len(awaited)):
            self._deserted_at = min(self._deserted_at, time.monotonic())
            if time.monotonic() - self._deserted_at > _LAST_MESSAGE_SECONDS:
                raise Broken.by_leaving(gone).error(self._label)

    def call_roll(self) -> None:
        """The requests themselves show who has not come."""

    def absent(self, peer: int | None) -> list[int]:
        others = [rank for rank in range(self.ranks) if rank != self._messages.monitor.rank]
        return [rank for rank in others if rank in self._requests or None in self._requests]


def _label(contents: str) -> bytes:
    return contents.encode().ljust(_LABEL_BYTES)
