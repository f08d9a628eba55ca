"""Notices between a ring's ranks: who is waiting, who has left, and what broke.

They travel only when something is slow or over, so a healthy call pays nothing for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from ringcoll._errors import RingError, RingTimeoutError, summarize
from ringcoll._health.notices import Broken, Left, Roll, Waiting
from ringcoll._runtime.inbox import cancel_receives
from ringcoll._runtime.lock import Lock
from ringcoll._runtime.mpi import Tag, running_mpi

if TYPE_CHECKING:
    from mpi4py import MPI


_LONGEST_REASON = 600


class Monitor:
    """An Observer for a ring. It owns the ring's communicator."""

    activity: Callable[[], tuple[int, str, bool]]  # the transport sets it

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm = comm
        self.rank, self.ranks = comm.Get_rank(), comm.Get_size()
        self.refusal: str | None = None  # why the ring takes no more calls
        self.broken: Broken | None = None
        self.left: dict[int, Left] = {}
        self._breaks: list[Broken] = []
        self._verdict: Broken | None = None
        self._roll = 0
        self._answers: dict[int, Waiting] = {}
        self._sends: list[MPI.Request] = []
        self._lock = Lock()  # a collective and a message may wait in two threads

    @property
    def _heard(self) -> Broken | None:
        """A break that ends this rank's call. One in a later call lets this one finish."""
        call = self.activity()[0]
        return next((news for news in self._breaks if news.timed_out or news.call <= call), None)

    def check_usable(self) -> None:
        if self.refusal:
            raise RingError(self.refusal, self.broken.ranks if self.broken else ())

    def check(self, peer: int | None) -> None:
        self.check_usable()
        self.listen(answer=True, peer=peer)
        call = self.activity()[0]
        gone = {rank: left.reason for rank, left in self.left.items() if left.calls < call}
        # Ranks that leave because of a failure say what it was first.
        if gone and not self._heard:
            self._verdict = Broken.by_leaving(gone)
        self._raise(self._heard or self._verdict)

    def check_unbroken(self) -> None:
        """A rank that gave up may since have changed the memory that it was sending from."""
        probe = self.comm.Iprobe  # twice, as in `_take_notices`
        if probe(tag=Tag.NOTICE) or probe(tag=Tag.NOTICE) or self._breaks:
            self.listen()
            self._raise(self._heard)

    def call_roll(self) -> None:
        self._roll += 1
        self._answers.clear()
        self._tell(self.present(), Roll(self._roll))

    def absent(self, peer: int | None) -> list[int]:
        call, _, transferring = self.activity()
        answers = [Waiting(self._roll, call, transferring, peer), *self._answers.values()]
        silent = [rank for rank in self.present() if rank not in self._answers]
        if self._breaks or any(answer.transferring or answer.call != call for answer in answers):
            # All arrived, so a silent rank may simply have finished. Blame those waited for.
            awaited = {answer.peer for answer in answers}
            silent = [rank for rank in silent if rank in awaited] or silent
        return silent or ([] if peer is None else [peer])

    def present(self) -> list[int]:
        """The other ranks that have not said that they have left."""
        return [rank for rank in range(self.ranks) if rank != self.rank and rank not in self.left]

    def abandon(self, error: BaseException) -> None:
        """This rank has stopped part-way through a call: tell the others, and refuse more."""
        if self.refusal and not self.broken:  # closed in mid-call
            self.broken = Broken(False, f"rank {self.rank} closed the ring", [self.rank])
            self._tell(self.present(), self.broken._replace(call=self.activity()[0]))
        if self.refusal:
            return
        if isinstance(error, RingTimeoutError) and not self._heard:
            self.broken = Broken(True, str(error), error.ranks)
        else:
            reason = f"rank {self.rank} was interrupted by {summarize(error)}"
            self.broken = self._heard or self._verdict or Broken(False, reason, [self.rank])
        self.refusal = f"this ring is broken and takes no more calls: {self.broken.reason}"
        cancel_receives(self.comm)
        if not self._heard:
            self._tell(self.present(), self.broken._replace(call=self.activity()[0]))

    def leave(self, reason: str) -> None:
        self.refusal = self.refusal or f"this ring has been closed: this rank {reason}"
        cancel_receives(self.comm)
        self._tell(set(range(self.ranks)) - {self.rank}, Left(self.activity()[0], reason))

    def is_quiet(self) -> bool:
        """Whether no notice can still be on its way. One could turn up in a later communicator."""
        self.listen()
        return not self._sends and not self.present()

    def listen(self, answer: bool = False, peer: int | None = None) -> None:
        with self._lock:
            self._take_notices(answer, peer)
            self._sends = [request for request in self._sends if not request.Test()]

    def _take_notices(self, answer: bool, peer: int | None) -> None:
        # Open MPI's probe looks first and makes progress afterwards, so a miss needs a second look.
        probe = self.comm.improbe
        mpi = running_mpi()
        assert mpi
        status = mpi.Status()
        while message := probe(tag=Tag.NOTICE, status=status) or probe(
            tag=Tag.NOTICE, status=status
        ):
            notice, sender = message.recv(), status.Get_source()
            if isinstance(notice, Roll) and answer:
                call, _, transferring = self.activity()
                self._tell([sender], Waiting(notice.number, call, transferring, peer))
            elif isinstance(notice, Waiting) and notice.roll == self._roll:
                self._answers[sender] = notice
            elif isinstance(notice, Left):
                self.left[sender] = notice
            elif isinstance(notice, Broken):
                self._breaks.append(notice)

    def _tell(self, ranks: Iterable[int], notice: Roll | Waiting | Left | Broken) -> None:
        mpi = running_mpi()
        assert mpi
        if isinstance(notice, Left | Broken):
            # Short enough to be sent eagerly: receiving it then never waits for its sender.
            notice = notice._replace(reason=notice.reason[:_LONGEST_REASON])
        for rank in ranks:
            with self._lock, suppress(mpi.Exception):  # the rank may be dead or out of reach
                self._sends.append(self.comm.isend(notice, rank, Tag.NOTICE))

    def _raise(self, news: Broken | None) -> None:
        if news:
            raise news.error(self.activity()[1])
