"""The opening of a call over MPI: every rank's digest and payload reach every other rank."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ringcoll._kernels import Work
from ringcoll._link.job import DIGEST_BYTES, DISSENT, Tag
from ringcoll._link.waiting import Waiter

if TYPE_CHECKING:
    from mpi4py import MPI

_MOST_CACHED_SIZES = 32


class _Step(NamedTuple):
    receive: MPI.Prequest
    send: MPI.Prequest
    source: int
    target: int
    arriving_digest: memoryview


class _Round(NamedTuple):
    steps: list[_Step]
    stride: int
    sent_bytes: int


class MpiOpening:
    """Bruck's all-gather: block i holds the digest and payload of the rank i places on.

    A rank that meets a different digest passes on DISSENT in place of its own, so after the last
    step either all ranks know that they agree, or all know that they do not.
    """

    def __init__(self, comm: MPI.Intracomm, waiter: Waiter, ride_bytes: int) -> None:
        self._comm = comm
        self._wait = waiter.wait
        self._rank, self._ranks = comm.Get_rank(), comm.Get_size()
        self._room = _stride(ride_bytes)
        self._blocks = np.zeros(self._ranks * self._room, np.uint8).data
        self._digest = self._blocks[:DIGEST_BYTES]
        self._payloads = self._blocks[DIGEST_BYTES:]
        self._rounds: dict[int, _Round] = {}
        self._steps = (self._ranks - 1).bit_length()
        self._count = self._sent_bytes = 0
        self._label = ""

    def open(self, digest: bytes, label: str, payload_bytes: int, work: Work | None) -> bool:
        """Whether all digests are equal. If so, `work` is folded from the payloads."""
        steps, stride, sent_bytes = self._rounds.get(payload_bytes) or self._add(payload_bytes)
        self._count += 1
        self._label = label
        self._digest[:] = digest
        if work:
            work.pack(self._payloads)
        for receive, send, source, target, arriving_digest in steps:
            send.Start()
            receive.Start()
            if not send.Test():
                self._wait(send, target)
            if not receive.Test():
                self._wait(receive, source)
            if arriving_digest.tobytes() != digest:
                self._digest[:] = digest = DISSENT
        self._sent_bytes += sent_bytes
        if digest is DISSENT:
            return False
        if work:
            work.fold(self._payloads, stride, self._rank)
        return True

    def activity(self) -> tuple[int, str, bool]:
        return self._count, self._label, False

    def traffic(self) -> tuple[int, int]:
        return self._count * self._steps, self._sent_bytes

    def close(self) -> None:
        """MPICH complains at exit about persistent requests that were not freed."""
        for each in self._rounds.values():
            for step in each.steps:
                if not step.receive.Test():
                    step.receive.Cancel()
                step.receive.free()
                step.send.free()
        self._rounds.clear()

    def _add(self, payload_bytes: int) -> _Round:
        if len(self._rounds) == _MOST_CACHED_SIZES:
            self.close()
        comm, stride, steps = self._comm, _stride(payload_bytes), []
        for distance in (1 << step for step in range(self._steps)):
            blocks = min(distance, self._ranks - distance)
            source = (self._rank + distance) % self._ranks
            target = (self._rank - distance) % self._ranks
            # A rank that disagrees may send the largest payload, so there is room for that.
            room = self._blocks[distance * stride :][: blocks * self._room]
            receive = comm.Recv_init(room, source, Tag.OPENING)
            send = comm.Send_init(self._blocks[: blocks * stride], target, Tag.OPENING)
            steps.append(_Step(receive, send, source, target, room[:DIGEST_BYTES]))
        self._rounds[payload_bytes] = _Round(steps, stride, (self._ranks - 1) * stride)
        return self._rounds[payload_bytes]


def _stride(payload_bytes: int) -> int:
    """Rounded up, so that each payload is aligned for any dtype."""
    return DIGEST_BYTES + -(-payload_bytes // 16) * 16
