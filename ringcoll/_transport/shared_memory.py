"""A host's shared memory: setting it up, and driving it from Python.

Python drives it for NumPy kernels and for rings that span hosts. Otherwise csrc/run.c does.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ringcoll._algorithms.choose import LINE_BYTES, Limits
from ringcoll._algorithms.schedule import Schedule
from ringcoll._extension import native
from ringcoll._health.deadlines import Waiter
from ringcoll._health.monitor import Monitor
from ringcoll._health.notices import Broken
from ringcoll._kernels.work import Work
from ringcoll._runtime.memory import overcommits
from ringcoll._transport.shared_files import Share, describe, map_together, raise_failures


def share_memory(
    share: Share, monitor: Monitor, host: tuple[int, ...], limits: Limits, waiter: Waiter
) -> native.SharedMemory:
    """All ranks get their host's, or all raise Unavailable."""
    rank, sizes = monitor.rank, (limits.fold_bytes, limits.buffer_bytes, limits.segment_bytes)
    size, place = native.share_bytes(len(host), *sizes) if native else 0, host.index(rank)
    own = None if overcommits() else range(place * size, (place + 1) * size)
    mapping = map_together(share, rank, host[0], len(host) * size, own)
    return native.SharedMemory(
        mapping,
        rank=place,
        ranks=len(host),
        fold_bytes=limits.fold_bytes,
        buffer_bytes=limits.buffer_bytes,
        segment_bytes=limits.segment_bytes,
        spins=waiter.memory_spins,
        probe=waiter.progress.probe,
        idle=waiter.idle,
        cannot_read=partial(_cannot_read, monitor),
    )


def allow_single_copy(memory: native.SharedMemory, share: Share) -> None:
    """If each of a host's ranks can read every other's memory. Else all raise Unavailable."""
    token = np.array(secrets.randbits(64), np.uint64)  # a pid may be another namespace's
    tokens = share((os.getpid(), token.ctypes.data, int(token)))
    failure = None
    for rank, (pid, address, value) in enumerate(tokens):
        try:
            if native.read_word_of_process(pid, address) != value:
                raise ProcessLookupError(f"process {pid} is another process")
        except OSError as error:
            failure = describe(f"process_vm_readv cannot read rank {rank}'s memory", error)
    raise_failures(share(failure))
    memory.set_pids(tuple(pid for pid, _, _ in tokens))


def _cannot_read(monitor: Monitor, rank: int, error: int) -> None:
    reason = (
        f"rank {rank}'s memory could not be read ({os.strerror(error)}): it has died, or no longer "
        "allows that. RINGCOLL_SINGLE_COPY=never does without it"
    )
    monitor.fail(Broken(False, reason, [rank]))


def open_in_memory(
    memory: native.SharedMemory, rank: int, digest: bytes, note: bytes, work: Work | None
) -> bool:
    """As Opening.open, but every rank reads every other's mailbox, in one step."""
    if not work:
        return memory.open(digest, note, 0)
    mapping, first = memoryview(memory.mapping), memory.next_payload_start(work.payload_bytes)
    starts = [first + each * memory.share_bytes for each in range(work.schedule.ranks)]
    agreed = memory.open(digest, note, work.pack(mapping[starts[rank] :]))
    if agreed:
        work.fold(mapping, starts)
    return agreed


class _Poll:
    """Looks like an MPI request, so that the same Waiter can wait for shared memory."""

    def __init__(self, look: Callable[[], Any], meanwhile: Callable[[], None]) -> None:
        self._look, self._meanwhile = look, meanwhile
        self.found: Any = None

    def Test(self) -> bool:
        self._meanwhile()
        self.found = self._look()
        return bool(self.found)


class ShmChannel:
    """`meanwhile` keeps the segments to and from other hosts moving."""

    def __init__(
        self,
        memory: native.SharedMemory,
        host: tuple[int, ...],
        waiter: Waiter,
        meanwhile: Callable[[], None],
    ) -> None:
        self._memory, self._host, self._waiter, self._meanwhile = memory, host, waiter, meanwhile
        self._places = {rank: place for place, rank in enumerate(host)}

    def receive(
        self, senders: list[tuple[int, int]], others: list[Any], schedule: Schedule
    ) -> list[memoryview]:
        """`others`, with each sender's segment in its place."""
        received, stride = others.copy(), schedule.segment_bytes + LINE_BYTES
        for index, sender in senders:
            # The offset is where it lands if it must be read from its sender.
            look = partial(self._memory.try_receive, self._places[sender], index * stride)
            received[index] = look() or self._wait_for(look, sender)
        return received

    def release(self, senders: list[tuple[int, int]]) -> None:
        """It never succeeds for a sender that has given up, whose notice then ends the wait."""
        for _, sender in senders:
            if not self._memory.try_release(place := self._places[sender]):
                self._wait_for(partial(self._memory.try_release, place), sender)

    def send(self, message: memoryview, targets: Sequence[int]) -> None:
        places = tuple([self._places[rank] for rank in targets])
        attempt = partial(self._memory.try_send, message, places)
        if (blocker := attempt()) is not None:
            self._wait_for(lambda: attempt() is None, self._host[blocker])

    def _wait_for(self, look: Callable[[], Any], peer: int) -> Any:
        self._waiter.wait(poll := _Poll(look, self._meanwhile), peer)
        return poll.found
