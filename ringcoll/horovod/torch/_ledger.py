"""Which rank has asked for what. Every rank of a process set keeps an identical copy."""

import pickle
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import ringcoll as rc
from ringcoll._runtime.clock import awake_seconds
from ringcoll.horovod.torch._requests import JOIN, Summary

# Most news fits, and rides along with the ring's agreement.
_SLOT_BYTES = 1024


class News(NamedTuple):
    requests: list[tuple[str, Summary]]
    expired: list[str]


@dataclass
class Entry:
    summaries: dict[int, Summary] = field(default_factory=dict)  # by rank
    since: float = field(default_factory=awake_seconds)
    warned: bool = False
    expired: bool = False


class Ledger:
    def __init__(self, ring: rc.Ring) -> None:
        self._ring = ring
        self.entries: dict[str, Entry] = {}

    def exchange(self, own: News) -> bool:
        """One round, in which all ranks take part. Returns whether anybody had news."""
        everyones = self._share(pickle.dumps(own))
        for rank, news in enumerate(everyones):
            for key, summary in news.requests:
                self.entries.setdefault(key, Entry()).summaries[rank] = summary
            for key in news.expired:
                self.entries[key].expired = True
        return any(news.requests or news.expired for news in everyones)

    def joined(self) -> list[int]:
        """In the order in which they joined."""
        summaries = self.entries[JOIN].summaries if JOIN in self.entries else {}
        return sorted(summaries, key=lambda rank: summaries[rank].joined_at)

    def missing(self, key: str) -> list[int]:
        present = {*self.entries[key].summaries, *self.joined()}
        return [rank for rank in range(rc.size(self._ring)) if rank not in present]

    def due(self) -> list[str]:
        """The keys that all ranks have asked for, or that have expired. A join comes last."""
        keys = [
            key for key, entry in self.entries.items() if entry.expired or not self.missing(key)
        ]
        return sorted(keys, key=JOIN.__eq__)

    def _share(self, text: bytes) -> list[News]:
        room = _SLOT_BYTES
        while True:
            slot = (len(text).to_bytes(8, "little") + text)[:room].ljust(room, b"\0")
            try:
                slots = rc.all_gather(np.frombuffer(slot, np.uint8), comm=self._ring, name="names")
            except rc.MismatchError:
                continue  # some rank tried a direct call, and now knows to join this round
            slots = slots.reshape(-1, room)
            needed = 8 + int(slots.view("<u8")[:, 0].max())
            if needed <= room:
                return [pickle.loads(slot[8:].data) for slot in slots]
            room = 1 << needed.bit_length()
