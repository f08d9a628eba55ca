"""Shared memory driven from Python: for NumPy kernels, and for rings that span hosts.

When neither applies, csrc/slots.c runs the whole call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ringcoll._kernels import Work
from ringcoll._link.waiting import Waiter

if TYPE_CHECKING:
    from ringcoll._native import SharedMemory


class ShmOpening:
    """Every rank reads every other's mailbox, in one step."""

    def __init__(self, memory: SharedMemory, rank: int, share_bytes: int) -> None:
        self._memory = memory
        self._rank = rank
        self._share_bytes = share_bytes
        self.activity = memory.activity

    def open(self, digest: bytes, label: str, payload_bytes: int, work: Work | None) -> bool:
        payloads = self._memory.next_payloads(payload_bytes)
        if work:
            work.pack(payloads[self._rank * self._share_bytes :])
        agreed = self._memory.open(digest, label, payload_bytes)
        if agreed and work:
            work.fold(payloads, self._share_bytes, 0)
        return agreed


class _Attempt:
    """Looks like an MPI request, so that the same Waiter can wait for a slot."""

    def __init__(self, attempt: Callable[[], memoryview | None], meanwhile: Callable[[], None]):
        self._attempt = attempt
        self._meanwhile = meanwhile
        self.slot: memoryview | None = None

    def Test(self) -> bool:
        self._meanwhile()
        self.slot = self._attempt()
        return self.slot is not None


class ShmChannel:
    """`meanwhile` keeps the segments to and from other hosts moving."""

    def __init__(
        self,
        memory: SharedMemory,
        local_ranks: list[int],
        waiter: Waiter,
        meanwhile: Callable[[], None],
    ) -> None:
        self._memory = memory
        self._local_ranks = local_ranks
        self._places = {rank: place for place, rank in enumerate(local_ranks)}
        self._waiter = waiter
        self._meanwhile = meanwhile

    def receive(self, source: int) -> memoryview:
        return self._wait_for(partial(self._memory.try_receive, self._places[source]), source)

    def release(self, source: int) -> None:
        self._memory.release(self._places[source])

    def reserve(self) -> memoryview:
        reader = self._local_ranks[self._memory.slowest_reader()]
        return self._wait_for(self._memory.try_reserve, reader)

    def send(self, target: int, buffer: memoryview, size: int) -> None:
        self._memory.send(self._places[target], size)

    def _wait_for(self, look: Callable[[], memoryview | None], peer: int) -> memoryview:
        attempt = _Attempt(look, self._meanwhile)
        self._waiter.wait(attempt, peer)
        assert attempt.slot is not None
        return attempt.slot
