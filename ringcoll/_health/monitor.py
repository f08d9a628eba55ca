"""Notices between a ring's ranks: who is waiting, who has left, and what broke.

They travel only when something is slow or over, so a healthy call pays nothing for them.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NoReturn

from ringcoll._errors import RingTimeoutError, summarize
from ringcoll._health.deadlines import Activity
from ringcoll._health.life import Life
from ringcoll._health.notices import Broken, Left, Notices, Roll, Waiting
from ringcoll._runtime.lock import Lock

# Short enough to be sent eagerly: receiving it then never waits for its sender.
_LONGEST_REASON = 600

# This rank has left them, and some other rank has not.
closed_rings: deque["Monitor"] = deque()
# More than the one that each new ring will add, so that they cannot pile up.
_CHECKED_AT_ONCE = 3


def free_closed_rings(most: int = _CHECKED_AT_ONCE) -> None:
    """It takes them in turn, so that its cost does not grow with their number."""
    for _ in range(min(most, len(closed_rings))):
        try:
            monitor = closed_rings.popleft()
        except IndexError:  # another thread has taken the last
            return
        if monitor.is_quiet():
            monitor.notices.close()
        else:
            closed_rings.append(monitor)


class Monitor:
    """An Observer for a ring."""

    def __init__(
        self,
        notices: Notices,
        life: Life,
        activity: Callable[[], Activity],
        ended: Callable[[], dict[int, Left]],
    ) -> None:
        self.notices, self.life, self.activity, self._ended = notices, life, activity, ended
        self.rank, self.ranks = notices.rank, notices.ranks
        self.left: dict[int, Left] = {}
        self.breaks: list[Broken] = []
        self._verdict: Broken | None = None
        self._roll = 0
        self._answers: dict[int, Waiting] = {}
        self._lock = Lock()  # a collective and a message may wait in two threads

    @property
    def _heard(self) -> Broken | None:
        """A break that ends this rank's call. One in a later call lets this one finish."""
        call = self.activity().call
        return next((news for news in self.breaks if news.timed_out or news.call <= call), None)

    def check(self, peer: int | None) -> None:
        self.life.check_open()
        away, (call, _, transferring) = self.away(answer=True, peer=peer), self.activity()
        # One that died in a transfer may have done its part. If not, some rank waits for it.
        gone = {
            rank: reason
            for rank, (calls, reason) in away.items()
            if (not transferring or rank == peer if calls is None else calls < call)
        }
        # Ranks that leave because of a failure say what it was first.
        if gone and not self._heard:
            self._verdict = Broken.by_leaving(gone)
        self._raise(self._heard or self._verdict)

    def fail(self, verdict: Broken, label: str | None = None) -> NoReturn:
        """This rank has found others at fault. `blame` will name them, and not this rank."""
        self._verdict = verdict
        raise verdict.error(label or self.activity().label)

    def check_unbroken(self) -> None:
        """What a rank sent before it gave up must not make another's call succeed."""
        self.life.check_open()
        if self.notices.has_arrivals() or self.breaks:
            self.listen()
            self._raise(self._heard)

    def call_roll(self) -> None:
        self._roll += 1
        self._answers.clear()
        self.notices.tell(self.present(), Roll(self._roll))

    def absent(self, peer: int | None) -> list[int]:
        call, _, transferring = self.activity()
        answers = [Waiting(self._roll, call, transferring, peer), *self._answers.values()]
        silent = [rank for rank in self.present() if rank not in self._answers]
        if self.breaks or any(answer.transferring or answer.call != call for answer in answers):
            # All arrived, so a silent rank may simply have finished. Blame those waited for.
            awaited = {answer.peer for answer in answers}
            silent = [rank for rank in silent if rank in awaited] or silent
        return silent or ([] if peer is None else [peer])

    def away(self, answer: bool = False, peer: int | None = None) -> dict[int, Left]:
        """The ranks that make no more calls: they have left, or wait for the end of a test."""
        ended = self._ended()  # first, because a rank's notices precede that news
        self.listen(answer, peer)
        return ended | self.left

    def present(self) -> list[int]:
        """The other ranks that have not said that they have left."""
        return [rank for rank in range(self.ranks) if rank != self.rank and rank not in self.left]

    def blame(self, error: BaseException) -> Broken:
        """Why this rank cannot finish its call, or make its next."""
        if isinstance(error, RingTimeoutError) and not self._heard:
            return Broken(True, str(error), error.ranks)
        reason = f"rank {self.rank} was interrupted by {summarize(error)}"
        return self._heard or self._verdict or Broken(False, reason, [self.rank])

    def announce(self, news: Broken, in_call: bool) -> None:
        self.notices.stop_messages()
        if not self._heard:
            self._tell(self.present(), news._replace(call=self.activity().call + (not in_call)))

    def leave(self, reason: str) -> None:
        self.notices.stop_messages()
        self._tell(set(range(self.ranks)) - {self.rank}, Left(self.activity().call, reason))
        closed_rings.appendleft(self)
        free_closed_rings()

    def is_quiet(self) -> bool:
        """Whether nothing can still be on its way. It could turn up in a later ring."""
        return self.listen() and not self.present()

    def listen(self, answer: bool = False, peer: int | None = None) -> bool:
        """Take in the notices that have come. It returns what `Notices.settle` does."""
        with self._lock:
            for sender, notice in self.notices.arrivals():
                if isinstance(notice, Roll) and answer:
                    call, _, transferring = self.activity()
                    self.notices.tell([sender], Waiting(notice.number, call, transferring, peer))
                elif isinstance(notice, Waiting) and notice.roll == self._roll:
                    self._answers[sender] = notice
                elif isinstance(notice, Left):
                    self.left[sender] = notice
                elif isinstance(notice, Broken):
                    self.breaks.append(notice)
            is_deserted = bool(self.life.refusals) and not self.present()
            return self.notices.settle(self.life.broken is not None, is_deserted)

    def _tell(self, ranks: Iterable[int], notice: Left | Broken) -> None:
        self.notices.tell(ranks, notice._replace(reason=notice.reason[:_LONGEST_REASON]))

    def _raise(self, news: Broken | None) -> None:
        if news:
            raise news.error(self.activity().label)
