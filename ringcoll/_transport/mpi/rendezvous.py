"""The start of a ring: the ranks get a private communicator, or learn who did not come."""

from __future__ import annotations

import os
import pickle
import struct
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ringcoll._algorithms.steps import Position
from ringcoll._errors import RingTimeoutError, is_in_step, mark_in_step
from ringcoll._health.deadlines import Pollable, Waiter
from ringcoll._health.harness import Harness, ended_ranks, harnesses
from ringcoll._health.monitor import Monitor, free_closed_rings
from ringcoll._runtime.leak import keep_forever
from ringcoll._settings import Settings
from ringcoll._transport.interfaces import Away
from ringcoll._transport.mpi import departures
from ringcoll._transport.mpi.attempts import Attempt
from ringcoll._transport.mpi.carrier import MpiCarrier
from ringcoll._transport.mpi.channel import MpiChannel
from ringcoll._transport.mpi.library import allows_threads, load_mpi, world_of
from ringcoll._transport.mpi.meeting import meeting_on
from ringcoll._transport.mpi.name_service import NameService
from ringcoll._transport.mpi.notices import MpiNotices
from ringcoll._transport.mpi.opening import MpiOpening
from ringcoll._transport.mpi.progress import MpiProgress

if TYPE_CHECKING:
    from mpi4py import MPI

_PRETENDING = "MPIR_CVAR_NUM_CLIQUES", "MPIR_CVAR_ODD_EVEN_CLIQUES", "MPIR_CVAR_NOLOCAL"
_SLOT_BYTES = 248


class MpiRendezvous:
    """Set-up uses MPI's collectives, in their nonblocking forms so that it has deadlines too.

    One that `resets` meets only others that do. `away` gives ranks that are known not to come.
    """

    has_mpi = True
    _slots: object = None  # the buffers of the latest `share`
    _first: MpiNotices | None = None  # of the ring that this one resets, as it was first made

    def __init__(
        self, parent: MPI.Intracomm, resets: bool = False, away: Away | None = None
    ) -> None:
        self._parent, self._mpi = parent, load_mpi()
        self.rank, self.ranks = parent.Get_rank(), parent.Get_size()
        self.members = _translate(parent, world_of(self._mpi))
        self._resets, self._away = resets, away or partial(ended_ranks, self.members)
        self._meeting = meeting_on(parent)
        self.allows_threads = allows_threads()
        self.may_pretend = any(map(os.environ.get, _PRETENDING))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._first and not error:
            self.notices.keep(self._first)
        if error and not is_in_step(error) and hasattr(self, "_attempt"):
            keep_forever((self._meeting, self._slots))  # a collective cannot be cancelled
            if isinstance(error, RingTimeoutError):
                departures.timed_out.add(self._meeting)
            self._attempt.end(error)

    def meet(self, settings: Settings, label: str) -> MpiNotices:
        names, resets = NameService(self._mpi), self._resets
        self._attempt = attempt = Attempt(names, self.members, self.rank, label, resets, self._away)
        self._waiter = Waiter(attempt, settings, MpiProgress(crowded=True))
        free_closed_rings()
        for harness in harnesses:
            self._wait_in_harness(harness)
        self.comm = self._meeting.duplicate(self._parent, attempt, self._wait)
        for harness in harnesses:
            harness.count_ring(self.members)
        departures.timed_out.discard(self._meeting)
        self.comm.Set_errhandler(self._mpi.ERRORS_RETURN)
        self.notices = MpiNotices(self.comm)
        return self.notices

    def share(self, value: object) -> list[Any]:
        """All send a slot of one size, and then a larger one if some value did not fit."""
        pickled, room = pickle.dumps(value), _SLOT_BYTES
        while True:
            slot = struct.Struct(f"q{room}s")
            own, slots = slot.pack(len(pickled), pickled), bytearray(slot.size * self.ranks)
            self._slots = own, slots
            self._wait(self.comm.Iallgather(own, slots))
            sizes, pickles = zip(*slot.iter_unpack(slots))
            if max(sizes) <= room:
                return list(map(pickle.loads, pickles))
            room = max(sizes)

    def host_leader(self) -> int:
        """It has no deadline, but all ranks have arrived."""
        host = self.comm.Split_type(self._mpi.COMM_TYPE_SHARED, self.rank)
        leader = _translate(host, self.comm)[0]
        host.Free()
        return leader

    def fail_together(self, error: Exception) -> NoReturn:
        self.comm.Free()
        mark_in_step(error)
        raise error

    def for_reset(self, away: Away) -> MpiRendezvous:
        """The ranks meet on the first private communicator. The user's may have been freed, and an
        interrupted reset may have left them with different later ones."""
        first = self._first or self.notices
        rendezvous = MpiRendezvous(first.comm, resets=True, away=away)
        rendezvous._first = first
        return rendezvous

    def carrier(self) -> MpiCarrier:
        return MpiCarrier(self.notices)

    def progress(self, crowded: bool) -> MpiProgress:
        return MpiProgress(crowded)

    def channel(self, waiter: Waiter, buffer_bytes: int) -> MpiChannel:
        return MpiChannel(self.notices, waiter, buffer_bytes)

    def opening(
        self, monitor: Monitor, me: Position, waiter: Waiter, fold_bytes: int
    ) -> MpiOpening:
        return MpiOpening(self.notices, monitor, me, waiter, fold_bytes)

    def _wait_in_harness(self, harness: Harness) -> None:
        """So that a failed test leaves no collective half started on the user's communicator."""
        try:
            self._wait(harness.arrive(self.members))
        except BaseException as error:
            # If the test may go on, all must be as it would with no harness.
            if not (self._attempt.is_deserted or isinstance(error, harness.ends_test)):
                self._meeting.start(self._parent, self._attempt)
            raise

    def _wait(self, request: Pollable, *_: object) -> None:
        self._waiter.wait(request, None)
        self._attempt.end(None)


def _translate(comm: MPI.Comm, into: MPI.Comm) -> list[int]:
    source, target = comm.Get_group(), into.Get_group()
    ranks = source.Translate_ranks(None, target)
    source.Free()
    target.Free()
    return ranks
