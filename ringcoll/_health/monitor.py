"""Notices between a ring's ranks: who is waiting, who has left, and what broke.

They travel only when something is slow or over, so a healthy call pays nothing for them.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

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
        # Each with whatever owns the memory that MPI may still read or write for it.
        self._unfinished: list[tuple[MPI.Request, object]] = []
        self._lock = Lock()  # a collective and a message may wait in two threads

    @property
    def _heard(self) -> Broken | None:
        """A break that ends this rank's call. One in a later call lets this one finish."""
        call = self.activity()[0]
        return next((news for news in self._breaks if news.timed_out or news.call <= call), None)

    def check_usable(self) -> None:
        if self.refusal:
            raise self.refusal_error()

    def refusal_error(self) -> RingError:
        return RingError(str(self.refusal), self.broken.ranks if self.broken else ())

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
        """What a rank sent before it gave up must not make another's call succeed."""
        self.check_usable()
        probe = self.comm.Iprobe  # twice, as in `_arrivals`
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

    def abandon(self, error: BaseException, in_call: bool = True) -> None:
        """This rank cannot finish its call, or make its next: tell the others, and refuse more."""
        call = self.activity()[0] + (not in_call)
        if self.refusal and not self.broken:  # closed in mid-call
            self.broken = Broken(False, f"rank {self.rank} closed the ring", [self.rank])
            self._tell(self.present(), self.broken._replace(call=call))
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
            self._tell(self.present(), self.broken._replace(call=call))

    def leave(self, reason: str) -> None:
        self.refusal = self.refusal or f"this ring has been closed: this rank {reason}"
        cancel_receives(self.comm)
        self._tell(set(range(self.ranks)) - {self.rank}, Left(self.activity()[0], reason))

    def finish_later(self, requests: Iterable[MPI.Request], memory: object = None) -> None:
        """For requests that nothing waits for any more. `memory` is kept until they have ended."""
        with self._lock:
            self._unfinished += [(request, memory) for request in requests]

    def has_finished(self) -> bool:
        self.listen()
        return not self._unfinished

    def is_quiet(self) -> bool:
        """Whether nothing can still be on its way. It could turn up in a later communicator."""
        return self.has_finished() and not self.present()

    def listen(self, answer: bool = False, peer: int | None = None) -> None:
        mpi = running_mpi()
        assert mpi
        with self._lock:
            self._take_notices(answer, peer)
            # A sender cannot let go of its array until the message has been received.
            if self.refusal and not self.present():
                self._discard(mpi.ANY_TAG)
            elif self.broken:
                self._discard(Tag.SEGMENT)
            self._unfinished = [each for each in self._unfinished if not _has_ended(mpi, each[0])]

    def _discard(self, tag: int) -> None:
        for message, status in self._arrivals(tag):
            buffer = bytearray(status.Get_count())
            self._unfinished.extend(zip(map(message.Irecv, [buffer]), [None]))  # with no gap

    def _arrivals(self, tag: int) -> Iterator[tuple[MPI.Message, MPI.Status]]:
        mpi = running_mpi()
        assert mpi
        status = mpi.Status()
        probe = partial(self.comm.Improbe, tag=tag, status=status)
        # Open MPI's probe looks first and makes progress afterwards, so a miss needs a second look.
        while message := probe() or probe():
            yield message, status

    def _take_notices(self, answer: bool, peer: int | None) -> None:
        for message, status in self._arrivals(Tag.NOTICE):
            message.Recv(pickled := bytearray(status.Get_count()))
            notice, sender = pickle.loads(pickled), status.Get_source()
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
            with suppress(mpi.Exception):  # the rank may be dead or out of reach
                self.finish_later([self.comm.Isend(pickle.dumps(notice), rank, Tag.NOTICE)])

    def _raise(self, news: Broken | None) -> None:
        if news:
            raise news.error(self.activity()[1])


def _has_ended(mpi: Any, request: MPI.Request) -> bool:
    with suppress(mpi.Exception):  # its peer may be dead
        if not request.Test():
            return False
    request.free()  # if it is persistent: MPICH complains at exit about those
    return True
