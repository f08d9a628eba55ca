"""The opening of a call over mpi4py: every rank's digest, payload and note reach every other."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ringcoll._algorithms.spread import spread
from ringcoll._algorithms.steps import Position
from ringcoll._health.deadlines import Waiter
from ringcoll._health.monitor import Monitor
from ringcoll._kernels.work import Work
from ringcoll._transport.limits import NOTE_BYTES
from ringcoll._transport.mpi.blocks import HEADER_BYTES, note_at, read_blocks, write_block
from ringcoll._transport.mpi.library import MessageTag
from ringcoll._transport.mpi.notices import MpiNotices

if TYPE_CHECKING:
    from mpi4py import MPI

_MOST_KEPT_REQUESTS = 64
# A block still arrives after its sender has given up, so a rank that may be late looks for
# that news. Looking costs a sixth of a small call, and is left out when calls follow this closely.
_LATE_SECONDS = 1e-4


class _Hop(NamedTuple):
    targets: tuple[int, ...]
    first_unsent: int | None  # the rank whose block that is, unless all so far are sent
    source: int | None
    arriving: list[int]  # the ranks whose blocks those are
    # Persistent requests start faster. They are kept by where the sent and the present blocks end.
    requests: dict[tuple[int, int], list[MPI.Prequest]]


class MpiOpening:
    calls = sent_bytes = 0
    waited_seconds = 0.0

    def __init__(
        self, notices: MpiNotices, monitor: Monitor, me: Position, waiter: Waiter, fold_bytes: int
    ) -> None:
        self._comm, self._wait, self._finish_later = notices.comm, waiter.wait, notices.finish_later
        self._check_unbroken, self._opened_at = monitor.check_unbroken, 0.0
        hops, row = spread(me)
        self._hops: list[tuple[Any, ...]] = []  # a plain tuple unpacks faster
        present = 1
        for targets, sent, source, received in hops:
            unsent, arriving = row[sent] if sent < present else None, row[present:][:received]
            self._hops.append(tuple(_Hop(targets, unsent, source, arriving, {})))
            present += received
        # A rank that disagrees may send the largest block, so there is room for that.
        room = 2 * HEADER_BYTES + fold_bytes + NOTE_BYTES
        self._row = np.zeros(len(row) * room, np.uint8).data
        self._payloads = self._row[HEADER_BYTES:]
        self._starts = np.zeros(me.size, np.int64).data  # of each rank's block
        self.for_c = self.exchange, self._row, self._starts

    def open(self, digest: bytes, note: bytes, work: Work | None) -> bool:
        payload_bytes = work.pack(self._payloads) if work else 0
        agreed = self.exchange(write_block(self._row, digest, note, payload_bytes))
        if agreed and work:
            work.fold(self._payloads, self._starts.tolist())
        return agreed

    def exchange(self, end: int) -> bool:
        """This rank's block ends there. Whether all ranks' digests are equal."""
        row, starts, agreed = self._row, self._starts, True
        self.calls += 1
        for targets, first_unsent, source, arriving, kept in self._hops:
            sent = end if first_unsent is None else starts[first_unsent]
            try:
                requests = kept[sent, end]
            except KeyError:
                requests = self._prepare(kept, (sent, end), targets, source)
            for request in requests:
                request.Start()
            self.sent_bytes += len(targets) * sent
            for request in requests:
                if not request.Test():
                    self.waited_seconds += self._wait(request, source)
            if (end := read_blocks(row, end, arriving, starts)) < 0:
                agreed, end = False, -end
        previous, self._opened_at = self._opened_at, monotonic()
        if self._opened_at - previous > _LATE_SECONDS:
            self._check_unbroken()
        return agreed

    @property
    def messages(self) -> int:
        return self.calls * sum(len(hop[0]) for hop in self._hops)

    def notes(self) -> list[bytes]:
        return [note_at(self._row, start) for start in self._starts]

    def tags(self) -> list[int]:
        return [self._row[start:][:HEADER_BYTES].cast("q")[1] for start in self._starts]

    def close(self) -> None:
        """Some requests are still active if the ring has broken."""
        every = []
        for _, _, source, _, kept in self._hops:
            while kept:
                every += (requests := kept.popitem()[1])
                if source is not None and not requests[-1].Test():
                    requests[-1].Cancel()
        self._finish_later(every)

    def _prepare(
        self,
        kept: dict[tuple[int, int], list[MPI.Prequest]],
        key: tuple[int, int],
        targets: tuple[int, ...],
        source: int | None,
    ) -> list[MPI.Prequest]:
        if len(kept) == _MOST_KEPT_REQUESTS:
            for request in kept.pop(next(iter(kept))):
                request.free()
        leaving, arriving = self._row[: key[0]], self._row[key[1] :]
        requests = [self._comm.Send_init(leaving, to, MessageTag.OPENING) for to in targets]
        if source is not None:
            requests.append(self._comm.Recv_init(arriving, source, MessageTag.OPENING))
        kept[key] = requests
        return requests
