"""Which ranks the others waited for, how long, and in which calls."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypeVar

from ringcoll._errors import name_ranks
from ringcoll._trace.records import DONE, CallRecord

_MOST_LABELS = 1000  # per rank
_OTHER_CALLS = "other calls"
_SHOWN = 3
_LEAST_SECONDS = 0.0005

Key = TypeVar("Key")


class WaitSummary:
    def __init__(self) -> None:
        self._seconds: dict[int, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._counts: dict[int, Counter[str]] = defaultdict(Counter)
        self._stuck: list[str] = []

    def add(self, parts: Mapping[int, CallRecord]) -> int:
        """A call that all its ranks made. Returns the last to arrive, which waited least."""
        last = min(parts, key=lambda rank: parts[rank].wait)
        seconds = max(part.wait for part in parts.values()) - parts[last].wait
        self._blame(last, parts[last].label, seconds)
        return last

    def add_incomplete(self, parts: Mapping[int, CallRecord], members: list[int]) -> None:
        """A call that some rank never finished, or never made."""
        if stuck := {rank: part for rank, part in parts.items() if part.state != DONE}:
            first = max(stuck.values(), key=lambda part: part.wait)
            line = f"{name_ranks(sorted(stuck))} did not finish {first.label}"
            # If any rank finished, all had arrived, and only their records are missing.
            absent = sorted(set(members) - set(parts)) if len(stuck) == len(parts) else []
            for rank in absent:
                self._blame(rank, first.label, first.wait)
            if absent:
                line += f": {name_ranks(absent)} had not arrived after {first.wait:.3f} s"
            self._stuck = [*self._stuck, line][:_SHOWN]

    def lines(self) -> list[str]:
        totals = {rank: sum(labels.values()) for rank, labels in self._seconds.items()}
        lines = []
        for rank in _largest(totals):
            seconds, counts = self._seconds[rank], self._counts[rank]
            lines.append(f"the others waited {totals[rank]:.3f} s for rank {rank}")
            for label in _largest(seconds):
                calls = f"{counts[label]} call{'s' * (counts[label] != 1)}"
                lines.append(f"  {seconds[label]:.3f} s in {label} ({calls})")
        return [*lines, *self._stuck] or ["no rank waited for another"]

    def _blame(self, rank: int, label: str, seconds: float) -> None:
        known = self._seconds[rank]
        if label not in known and len(known) >= _MOST_LABELS:
            # The smaller half makes room, so that a long wait late in a job keeps its name.
            named = sorted(known.keys() - {_OTHER_CALLS}, key=known.__getitem__)
            for small in named[: _MOST_LABELS // 2]:
                known[_OTHER_CALLS] += known.pop(small)
                self._counts[rank][_OTHER_CALLS] += self._counts[rank].pop(small)
        known[label] += seconds
        self._counts[rank][label] += 1


def _largest(seconds: Mapping[Key, float]) -> list[Key]:
    keys = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_SHOWN]
    return [key for key in keys if seconds[key] >= _LEAST_SECONDS]
