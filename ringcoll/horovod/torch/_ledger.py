"""Which rank has asked for what. Every rank of a process set keeps an identical copy."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import ringcoll as rc
from ringcoll._front import Core, awake_seconds
from ringcoll.horovod.torch._requests import JOIN, Summary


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
    def __init__(self, core: Core) -> None:
        self._core = core
        self.entries: dict[str, Entry] = {}

    def exchange(self, own: News) -> bool:
        """One round, in which all ranks take part. Returns whether anybody had news."""
        everyones = self._share(own)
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
        return [rank for rank in range(self._core.size) if rank not in present]

    def due(self) -> list[str]:
        """The keys that all ranks have asked for, or that have expired. A join comes last."""
        keys = [
            key for key, entry in self.entries.items() if entry.expired or not self.missing(key)
        ]
        return sorted(keys, key=JOIN.__eq__)

    def _share(self, own: News) -> list[News]:
        while True:
            # A mismatch is from a rank that tried a direct call, and now knows to join this round.
            with suppress(rc.MismatchError):
                return self._core.share(own, "names")
