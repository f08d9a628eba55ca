"""The start of a ring with no MPI: the ranks meet on a board, and then talk through inboxes."""

from __future__ import annotations

import os
import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import sleep  # by name, so that a test's mock of it stays out
from typing import Any, NoReturn, Self

from ringcoll._errors import (
    MismatchError,
    RingError,
    RingTimeoutError,
    is_in_step,
    mark_in_step,
    name_ranks,
    summarize,
)
from ringcoll._health.deadlines import Activity, Progress, Waiter
from ringcoll._health.exits import notice_multiprocessing_exit
from ringcoll._health.monitor import free_closed_rings
from ringcoll._health.notices import Broken, Left
from ringcoll._settings import Settings
from ringcoll._transport.interfaces import Away
from ringcoll._transport.shared_files import Unavailable
from ringcoll._transport.store.boards import board_in
from ringcoll._transport.store.carrier import InboxCarrier
from ringcoll._transport.store.channel import NoChannel
from ringcoll._transport.store.entries import OBSTACLES, Entry, digest, own_place
from ringcoll._transport.store.files import Address
from ringcoll._transport.store.inbox import Inbox, Kind
from ringcoll._transport.store.meeting import Meeting
from ringcoll._transport.store.notices import DIED, InboxNotices


class _Sleep:
    """The Progress of a program that has no messages of its own."""

    probe = 0, 0, 0, 0

    def __init__(self, crowded: bool) -> None:
        self.crowded = crowded

    def pause(self, seconds: float) -> None:
        sleep(seconds) if seconds else os.sched_yield()


class StoreRendezvous:
    """Ranks meet only others with the same `topic`. `member` is this rank's number in the job.

    To a Waiter it is the observer, and in `share` the request too.
    """

    allows_threads, may_pretend, has_mpi = True, False, False
    _inbox: Inbox | None = None
    _meeting: Meeting | None = None
    _root = ""  # a name that the ranks of the first ring share, and keep through its resets
    _is_told = False  # the others know of this rank's error

    def __init__(
        self,
        store: Path | Any,
        topic: str,
        rank: int,
        ranks: int,
        member: int,
        progress: Callable[[bool], Progress] | None = None,
        away: Away = dict,
    ) -> None:
        self._store, self._topic, self.rank, self.ranks = store, topic, rank, ranks
        self.members = list(range(ranks))  # the others' are not known until they meet
        self.members[rank] = member
        self.progress, self._away = progress or _Sleep, away
        self._shared: dict[int, deque[Any]] = {}  # each other rank's values, once they have met

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._away = dict  # which holds another ring
        if error and self._inbox:
            if self._meeting and not (self._is_told or is_in_step(error)):
                with suppress(OSError):  # such as no descriptor to spare
                    self._tell(self._inbox, self._meeting, error)
            self._inbox.close()

    def meet(self, settings: Settings, label: str) -> InboxNotices:
        notice_multiprocessing_exit()
        free_closed_rings()
        self._label, self._waiter = label, Waiter(self, settings, self.progress(True))
        self.check(None)  # before the store is asked, which may have gone with a rank
        place = own_place()
        inbox = self._inbox = None if place in OBSTACLES else Inbox()
        address = inbox.address if inbox else Address(secrets.token_hex(8), 0, 0)
        own = Entry(address, self.rank, self.ranks, self.members[self.rank], 0, place, self._topic)
        meeting = self._meeting = Meeting(board_in(self._store, settings), own, self._check_lost)
        try:
            self._waiter.wait(meeting, None)
            if not (error := _kept_apart(meeting.roster)):
                return self._begin(meeting)
        except BaseException:
            meeting.withdraw()
            raise
        meeting.part()
        self.fail_together(error)

    def share(self, value: object) -> list[Any]:
        for rank in self._shared:
            self.notices.inbox.post(self.notices.addresses[rank], Kind.SHARE, value)
        self._waiter.wait(self, None)
        return [value if r == self.rank else self._shared[r].popleft() for r in range(self.ranks)]

    def host_leader(self) -> int:
        return 0

    def fail_together(self, error: Exception) -> NoReturn:
        if self._shared:
            self.share(None)  # which raises if the real cause is that a rank has gone
        mark_in_step(error)
        raise error

    def for_reset(self, away: Away) -> StoreRendezvous:
        rendezvous = self._among(list(range(self.ranks)), "reset", away)
        rendezvous._root = self._root
        return rendezvous

    def for_members(self, members: list[int], away: Away) -> StoreRendezvous:
        """For a ring of some of these ranks, in the order given."""
        return self._among(members, members, away)

    def carrier(self) -> InboxCarrier:
        return InboxCarrier(self.notices)

    def channel(self, waiter: Waiter, buffer_bytes: int) -> NoChannel:
        return NoChannel(buffer_bytes)

    def opening(self, *_: object) -> NoReturn:
        raise AssertionError("a ring on one host opens its calls in shared memory")

    def Test(self) -> bool:
        while record := self.notices.inbox.take(Kind.SHARE):
            if (sender := self.notices.rank_of.get(record[0])) is not None:
                self._shared[sender].append(record[1])
        return all(self._shared.values())

    def activity(self) -> Activity:
        return Activity(0, self._label)

    def check(self, peer: int | None) -> None:
        if not self._shared:
            if away := self._away():
                self._hear()
                self._raise_for({rank: left.reason for rank, left in away.items()})
            return
        gone = [rank for rank in self.absent(None) if not self.notices.addresses[rank].is_alive()]
        if not self.Test():  # which comes second: a rank may have sent its value and left
            self._hear()
            self._raise_for({rank: DIED for rank in gone if not self._shared[rank]})

    def call_roll(self) -> None:
        """A deadline is near, so a conflict can wait for no more ranks."""
        if self._meeting and self._meeting.conflict:
            raise self._meeting.conflict

    def absent(self, peer: int | None) -> list[int]:
        if self._shared or not self._meeting:
            return [rank for rank, values in self._shared.items() if not values]
        return self._meeting.absent

    def _begin(self, meeting: Meeting) -> InboxNotices:
        assert self._inbox
        self.notices = InboxNotices(self._inbox, [entry.address for entry in meeting.roster])
        self.members[:] = [entry.member for entry in meeting.roster]
        self._root = self._root or meeting.roster[0].address.token
        self._shared = {rank: deque() for rank in range(self.ranks) if rank != self.rank}
        self.share(None)
        if self.rank == 0:  # the next `share` keeps the others from a new meeting until then
            meeting.clear()
        return self.notices

    def _among(self, ranks: list[int], purpose: object, away: Away) -> StoreRendezvous:
        return StoreRendezvous(
            self._store,
            digest((self._root, purpose)),
            ranks.index(self.rank),
            len(ranks),
            self.members[self.rank],
            self.progress,
            lambda: {ranks.index(rank): left for rank, left in away().items() if rank in ranks},
        )

    def _check_lost(self, entries: list[Entry]) -> None:
        """A rank that lives on has given up, and may come again."""
        self._hear()
        self._raise_for({each.rank: DIED for each in entries if each.address.process_has_ended()})

    def _raise_for(self, reasons: dict[int, str]) -> None:
        if reasons:
            raise Broken.by_leaving(reasons).error(self._label)

    def _hear(self) -> None:
        if self._inbox and (record := self._inbox.take(Kind.FAILURE)):
            self._is_told, (_, news) = True, record
            raise news.error(self._label) if isinstance(news, Broken) else news

    def _tell(self, inbox: Inbox, meeting: Meeting, error: BaseException) -> None:
        reason = f"was interrupted by {summarize(error)}"
        news = Broken.by_leaving({self.rank: reason})
        if isinstance(error, RingError):
            news = Broken(isinstance(error, RingTimeoutError), str(error), error.ranks)
        for entry in meeting.near:
            inbox.post(entry.address, Kind.FAILURE, error if type(error) is MismatchError else news)
            inbox.post(entry.address, Kind.NOTICE, Left(0, reason))  # it may have its ring by now


def _kept_apart(roster: list[Entry]) -> Unavailable | None:
    """Every rank has the same roster, and so the same answer."""
    if ranks := [entry.rank for entry in roster if entry.place in OBSTACLES]:
        cause = f"on rank {ranks[0]}, {OBSTACLES[roster[ranks[0]].place]}"
    elif ranks := [entry.rank for entry in roster if entry.place != roster[0].place]:
        cause = f"rank 0's host, container or user is not that of {name_ranks(ranks)}"
    else:
        return None
    advice = "Use an MPI launcher, such as `ringcoll run` or `ringcoll torchrun`"
    return Unavailable(f"the ranks cannot share memory: {cause}. {advice}", ranks)
