"""Messages between two ranks of a ring, outside its collectives, with the same deadlines."""

from __future__ import annotations

import math
import operator
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import islice, repeat
from typing import Any

import numpy as np

from ringcoll._arrays.elements import Array
from ringcoll._errors import MismatchError, RingError, name_ranks
from ringcoll._health.deadlines import Activity, Waiter
from ringcoll._health.monitor import Monitor
from ringcoll._health.notices import Broken
from ringcoll._transport import matching
from ringcoll._transport.interfaces import Carrier

_MOST_TAG, _GREETING = 2**31 - 1, -1
# What a rank sent before it left may still be on its way.
_LAST_MESSAGE_SECONDS = 0.5
# MPI moves a message only inside an MPI call, so the progress thread makes one this often. It
# tests some of the deliveries in turn, to free their memory: one test moves them all.
_PROGRESS_SECONDS, _TESTED_AT_ONCE = 0.002, 32


class Messages:
    """Both ends use a copy of the bytes."""

    def __init__(
        self,
        carrier: Carrier,
        monitor: Monitor,
        waiter: Waiter,
        give_up: Callable[[BaseException], None],
    ) -> None:
        self.carrier, self._matcher = carrier, matching.Matcher(carrier)
        self.monitor, self.waiter, self.give_up = monitor, waiter, give_up
        # MPI needs their buffers even if the caller drops them.
        self.unfinished: set[Delivery] = set()
        self.moving: OrderedDict[Delivery, None] = OrderedDict()  # those but the unmatched
        self._progressing = False
        carrier.on_stop.append(self._stop)

    def send(
        self,
        data: Array,
        contents: str,
        target: int,
        tag: int,
        on_end: Callable[[], None] | None = None,
    ) -> Delivery:
        with matching.lock:
            self._check(tag, target)
            requests = self.carrier.send(data, contents, target, tag)
            delivery = Delivery(self, "send", on_end)
            self.unfinished.add(delivery)
            self.moving[delivery] = None
            delivery.requests.extend(zip(repeat(target), requests))
            return self._begin(delivery)

    def receive(
        self,
        contents: str,
        source: int | None,
        tag: int,
        store: Callable[[Array], None],
        on_end: Callable[[], None] | None = None,
    ) -> Delivery:
        """`store` gets the bytes, if they are the `contents` expected."""

        def unwrap() -> int:
            sender = receive.source
            assert sender is not None
            if receive.contents != contents:
                message = f"recv expected {contents}, but rank {sender} sent {receive.contents}"
                raise MismatchError(message, [sender])
            store(receive.body)
            return sender

        with matching.lock:
            self._check(tag, source)
            delivery = Delivery(self, "recv", on_end, unwrap)
            receive = matching.Receive(source, tag, partial(self.moving.setdefault, delivery))
            delivery.requests.append((source, receive))
            self.unfinished.add(delivery)
            self._matcher.post(receive)
            return self._begin(delivery)

    def greet(self, ranks: list[int], label: str, timeout: float | None) -> None:
        """Return once all these ranks have called this."""
        self.monitor.life.check_open()
        greeting = Delivery(self, label)
        with matching.lock:
            for rank in set(ranks) - {self.monitor.rank}:
                receive = matching.Receive(rank, _GREETING, lambda: None)
                self._matcher.post(receive)
                requests = *self.carrier.send(np.empty(0, np.uint8), "", rank, _GREETING), receive
                greeting.requests += zip(repeat(rank), requests)
        greeting.wait(timeout)

    def _check(self, tag: int, peer: int | None) -> None:
        self.monitor.life.check_open()
        if peer is not None and not 0 <= peer < self.monitor.ranks:
            raise ValueError(f"{peer} is not one of the {self.monitor.ranks} ranks")
        if not 0 <= operator.index(tag) <= _MOST_TAG:
            raise ValueError(f"tag must be between 0 and {_MOST_TAG}, not {tag}")

    def _begin(self, delivery: Delivery) -> Delivery:
        delivery.advance()
        # With no threads, messages move only while this rank waits in ringcoll.
        if self.unfinished and self.carrier.allows_threads and not self._progressing:
            threading.Thread(target=self._progress, name="ringcoll-messages", daemon=True).start()
            self._progressing = True
        return delivery

    def _progress(self) -> None:
        """Move messages while the program is busy elsewhere, until none is left."""
        while True:
            time.sleep(_PROGRESS_SECONDS)
            with matching.lock:
                if self.monitor.life.refusals or not self.unfinished:
                    self._progressing = False
                    return
                matching.match_receives()
                for delivery in list(islice(self.moving, _TESTED_AT_ONCE)):
                    self.moving.move_to_end(delivery)
                    delivery.advance()

    def _stop(self) -> None:
        """The ring takes no more messages. Its notices finish those that MPI still has."""
        with matching.lock:
            self._matcher.stop()
            for delivery in list(self.unfinished):
                delivery.advance()
                delivery.end(self.monitor.life.error())


class Delivery:
    """Requests in flight, with their peers. To a Waiter it is the request and the observer."""

    def __init__(
        self,
        messages: Messages,
        label: str,
        on_end: Callable[[], None] | None = None,  # it runs in any thread, and must not block
        unwrap: Callable[[], int] | None = None,  # it returns the sender
    ) -> None:
        self._messages = messages
        self._label = label
        self._unwrap = unwrap
        self._on_end = on_end
        self._deserted_at = math.inf
        self._ended = False
        self.requests: list[tuple[int | None, Any]] = []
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
        with matching.lock:
            if not self._ended:
                matching.match_receives()
                self.advance()
        if self.error:
            raise self.error
        return self._ended

    def advance(self) -> None:
        """Call it with the lock of matching.py. An error is kept for whoever waits."""
        try:
            self.requests = [each for each in self.requests if not each[1].Test()]
            if not self.requests:
                if self._unwrap:
                    self.source = self._unwrap()
                self.end(None)
        except self._messages.carrier.failure as error:
            self.end(RingError(f"{self._label} failed: {error}", self.absent(None)))
        except Exception as error:
            self.end(error)

    def end(self, error: BaseException | None) -> None:
        """Call it with the lock of matching.py."""
        if self._ended:
            return
        self.error, self._ended, self._unwrap = error, True, None
        requests, self.requests = self.requests, []
        for _, request in requests:
            is_receive = isinstance(request, matching.Receive)
            self._messages.carrier.finish_later(request.requests or () if is_receive else [request])
        self._messages.unfinished.discard(self)
        self._messages.moving.pop(self, None)
        if self._on_end:
            self._on_end()

    def _give_up(self, error: BaseException) -> None:
        with matching.lock:
            was_in_flight = bool(self.requests)
            self.end(error)
            # A message that comes late would be taken for the next one.
            if was_in_flight and not self._messages.monitor.life.refusals:
                self._messages.give_up(error)

    def activity(self) -> Activity:
        return Activity(0, f"{self._label} with {name_ranks(self.absent(None))}")

    def check(self, peer: int | None) -> None:
        monitor, awaited = self._messages.monitor, self.absent(None)
        monitor.life.check_open()
        gone = {rank: left.reason for rank, left in monitor.away().items() if rank in awaited}
        is_deserted = gone and (None not in dict(self.requests) or len(gone) == len(awaited))
        # A rank whose ring has broken sends no more, and nor does one that waits for it.
        if is_deserted or monitor.breaks:
            self._deserted_at = min(self._deserted_at, time.monotonic())
            if time.monotonic() - self._deserted_at > _LAST_MESSAGE_SECONDS:
                monitor.fail(next(iter(monitor.breaks), Broken.by_leaving(gone)), self._label)

    def call_roll(self) -> None:
        """The requests themselves show who has not come."""

    def absent(self, peer: int | None) -> list[int]:
        peers = {each for each, _ in self.requests}
        others = [rank for rank in range(self.ranks) if rank != self._messages.monitor.rank]
        return [rank for rank in others if rank in peers or None in peers]
