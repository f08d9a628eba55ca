"""Ranks find each other on a board, which earlier jobs may have used.

Each adds an entry with a random token. Once it sees an entry for every rank, it adds an *echo*: a
digest of those entries. The ranks have met when all have the same echo. No earlier job can have
left that, because it depends on each rank's new token.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from time import monotonic  # by name, so that a test's mock of it stays out

from ringcoll._errors import MismatchError, name_ranks
from ringcoll._transport.store.boards import Board
from ringcoll._transport.store.entries import MOST_AGE, OBSTACLES, Entry, digest, parse

_NO_ECHO, _PARTING = "0", "parting"
# Between looks at the board: this share of the wait so far, within these seconds.
_LOOK_SHARE, _LOOK_SECONDS = 1 / 8, 0.05
# A conflict may be with a rank that is just giving up. And ranks that are about to arrive should
# hear of it too, or they would wait until their timeout.
_CONFLICT_SECONDS, _CONFLICT_SECONDS_IF_SOME_ARE_MISSING = 0.3, 5.0
_PARTING_SECONDS = 2.0


class Meeting:
    """It looks like an MPI request. `check` gets the entries that were alive and are no longer."""

    def __init__(self, board: Board, own: Entry, check: Callable[[list[Entry]], None]) -> None:
        self._board, self._check = board, check
        ages = [entry.age + 1 for entry in parse(board.lines())]
        self.own = own._replace(age=min(max(ages, default=0), MOST_AGE))
        self.near: list[Entry] = []  # those that are alive, and can share memory with this rank
        self.roster: list[Entry] = []  # in the order of the ranks, once there is one for each
        self.absent = [rank for rank in range(own.size) if rank != own.rank]
        self.conflict: MismatchError | None = None
        self._longest_pause = _LOOK_SECONDS * min(1 + own.size / 16, 10)  # a look reads every entry
        self._start = self._next_look = monotonic()
        self._conflict_since, self._echo = math.inf, _NO_ECHO

    def Test(self) -> bool:
        if (now := monotonic()) < self._next_look:
            return False
        self._next_look = now + min((now - self._start) * _LOOK_SHARE, self._longest_pause)
        try:
            entries = parse(self._board.lines())
        except Exception:
            self._check([entry for entry in self.near if not entry.address.is_alive()])
            raise  # unless the store has gone with a rank, which is the better news
        if self.roster and all(self._echo in entries.get(each, ()) for each in self.roster):
            return True
        self._survey(entries)
        self._raise_if_conflict_lasts(now)
        if self._echo not in entries.get(self.own, ()):  # also if the folder has been emptied
            self._board.add(self.own.line(self._echo))
        return False

    def clear(self) -> None:
        """All ranks have met. Remove their entries, and what earlier jobs have left."""
        self._remove(self._is_over)

    def withdraw(self) -> None:
        with suppress(Exception):  # the store may have gone with the rank that served it
            self._remove(lambda entry: entry == self.own)

    def part(self) -> None:
        """The ranks have met, and cannot go on. The slowest needs the entries, and their store."""
        with suppress(Exception):
            self._board.add(self.own.line(_PARTING))
            deadline = monotonic() + _PARTING_SECONDS
            while monotonic() < deadline:
                entries = parse(self._board.lines())
                if all(_PARTING in entries.get(each, [_PARTING]) for each in self.roster):
                    return self.withdraw()
                time.sleep(_LOOK_SECONDS)

    def _is_over(self, entry: Entry) -> bool:
        if self._is_local(entry):
            return entry in self.roster or not entry.address.is_alive()
        return entry.topic == self.own.topic

    def _is_local(self, entry: Entry) -> bool:
        return entry.place == self.own.place and entry.place not in OBSTACLES

    def _survey(self, entries: dict[Entry, set[str]]) -> None:
        own = self.own
        others = [each for each in entries if each.topic == own.topic and each != own]
        near = [each for each in others if self._is_local(each) and each.address.is_alive()]
        self._check(list(set(self.near).difference(near)))
        self.near = near
        self.conflict = _conflict([own, *self.near])
        # Whether a far one is alive shows only in its echo, so the latest is taken.
        far = sorted((each for each in others if not self._is_local(each)), key=_age)
        chosen = {each.rank: each for each in (*far, *self.near, own) if each.size == own.size}
        missing = [rank for rank in range(own.size) if rank not in chosen]
        self.roster = [] if missing or self.conflict else [chosen[r] for r in range(own.size)]
        self._echo = digest(self.roster) if self.roster else _NO_ECHO
        silent = [e.rank for e in self.roster if e != own and self._echo not in entries[e]]
        self.absent = missing or silent

    def _raise_if_conflict_lasts(self, now: float) -> None:
        self._conflict_since = min(self._conflict_since, now) if self.conflict else math.inf
        all_came = len(self.near) + 1 >= max(each.size for each in (self.own, *self.near))
        seconds = _CONFLICT_SECONDS if all_came else _CONFLICT_SECONDS_IF_SOME_ARE_MISSING
        if self.conflict and now - self._conflict_since > seconds:
            raise self.conflict

    def _remove(self, is_unwanted: Callable[[Entry], bool]) -> None:
        entries = parse(self._board.lines())
        self._board.remove(
            [e.line(echo) for e in filter(is_unwanted, entries) for echo in entries[e]]
        )


def _age(entry: Entry) -> tuple[int, str]:
    return entry.age, entry.address.token


def _conflict(entries: list[Entry]) -> MismatchError | None:
    by_size, by_rank = defaultdict(list), defaultdict(list)
    for entry in sorted(entries, key=lambda entry: (entry.rank, entry.address.pid)):
        by_size[entry.size].append(entry.rank)
        by_rank[entry.rank].append(entry.address.pid)
    if twice := [rank for rank, pids in by_rank.items() if len(pids) > 1]:
        pids = ", ".join(map(str, by_rank[twice[0]]))
        return MismatchError(
            f"more than one process has come as rank {twice[0]} (process ids {pids}): give each a "
            "number of its own, and each running job a store of its own",
            twice,
        )
    (usual, majority), *odd = sorted(by_size.items(), key=lambda group: -len(group[1]))
    if not odd:
        return None
    claims = ", ".join(f"{name_ranks(ranks)} gave size {size}" for size, ranks in odd)
    return MismatchError(
        f"the sizes differ: {claims}, but {name_ranks(majority)} gave size {usual}",
        [rank for _, ranks in odd for rank in ranks],
    )
