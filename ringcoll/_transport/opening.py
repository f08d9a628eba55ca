"""The opening of a call over mpi4py: every rank's digest, payload and note reach every other."""

from __future__ import annotations

import struct
from typing import TYPE_CHECKING

import numpy as np

from ringcoll._algorithms.spread import spread
from ringcoll._algorithms.steps import Position
from ringcoll._health.deadlines import Waiter
from ringcoll._kernels.work import Work
from ringcoll._runtime.mpi import Tag
from ringcoll._transport.limits import NOTE_BYTES

if TYPE_CHECKING:
    from mpi4py import MPI

# A block is a header (digest, the block's size, the payload's, the note's), a payload and a note.
_HEADER = struct.Struct("16siii4x")
_HEADER_BYTES = _HEADER.size
_write_header, _read_header = _HEADER.pack_into, _HEADER.unpack_from
_ALIGNMENT = 32  # enough for any dtype
_MOST_KEPT_REQUESTS = 64


class MpiOpening:
    calls = messages = sent_bytes = 0
    waited_seconds = 0.0

    def __init__(self, comm: MPI.Intracomm, me: Position, waiter: Waiter, fold_bytes: int) -> None:
        self._comm, self._wait = comm, waiter.wait
        hops, row = spread(me)
        # Persistent requests start faster. Each hop keeps them by where its blocks end and start.
        self._hops = [(*hop, dict[tuple[int, int], list["MPI.Prequest"]]()) for hop in hops]
        places = {rank: index for index, rank in enumerate(row)}
        self._places = [places[rank] for rank in range(me.size)]
        # A rank that disagrees may send the largest block, so there is room for that.
        room = _HEADER_BYTES + fold_bytes + NOTE_BYTES + _ALIGNMENT
        self._row = np.zeros(len(row) * room, np.uint8).data
        self._payloads = self._row[_HEADER_BYTES:]
        self._starts = [0] * (len(row) + 1)

    def open(self, digest: bytes, note: bytes, work: Work | None) -> bool:
        """Whether all digests are equal. If so, `work` is folded from the payloads."""
        row, starts = self._row, self._starts
        size = work.pack(self._payloads) if work else 0
        if note:
            self._payloads[size : size + len(note)] = note
        starts[1] = end = (size + len(note) + _HEADER_BYTES + _ALIGNMENT - 1) & -_ALIGNMENT
        _write_header(row, 0, digest, end, size, len(note))
        self.calls += 1
        agreed, blocks = True, 1
        for targets, sent, source, received, kept in self._hops:
            key = starts[sent], end
            requests = kept.get(key) or self._prepare(kept, key, targets, source)
            for request in requests:
                request.Start()
            self.messages += len(targets)
            self.sent_bytes += len(targets) * key[0]
            for request in requests:
                if not request.Test():
                    self.waited_seconds += self._wait(request, source)
            while received:
                theirs, size, _, _ = _read_header(row, end)
                agreed = agreed and theirs == digest
                blocks, received = blocks + 1, received - 1
                starts[blocks] = end = end + size
        if agreed and work:
            work.fold(self._payloads, [starts[place] for place in self._places])
        return agreed

    def notes(self) -> list[bytes]:
        """Every rank's, from the latest opening."""
        notes = []
        for place in self._places:
            _, _, size, length = _read_header(self._row, start := self._starts[place])
            notes.append(self._payloads[start + size : start + size + length].tobytes())
        return notes

    def close(self) -> None:
        """MPICH complains at exit about persistent requests that were not freed."""
        for _, _, source, _, kept in self._hops:
            while kept:
                requests = kept.popitem()[1]
                if source is not None and not requests[-1].Test():
                    requests[-1].Cancel()
                for request in requests:
                    request.free()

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
        kept[key] = requests = [self._comm.Send_init(leaving, to, Tag.OPENING) for to in targets]
        if source is not None:
            requests.append(self._comm.Recv_init(arriving, source, Tag.OPENING))
        return requests
