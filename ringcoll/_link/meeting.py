"""The ranks' first meeting: it yields a private communicator, or names who did not come."""

from __future__ import annotations

import pickle
import time
import zlib
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ringcoll._errors import RingError, RingTimeoutError
from ringcoll._link import leaving
from ringcoll._link.board import Board, departure_topic
from ringcoll._link.library import load_mpi
from ringcoll._link.notices import Broken
from ringcoll._link.waiting import Waiter
from ringcoll._settings import Settings

if TYPE_CHECKING:
    from mpi4py import MPI

# Once all have arrived, a rank that leaves has most likely finished the meeting ahead of this one.
_STRAGGLER_SECONDS = 1.5


class Meeting:
    """Set-up uses MPI's collectives, in their nonblocking forms so that it has deadlines too."""

    def __init__(self, parent: MPI.Intracomm, settings: Settings, label: str) -> None:
        leaving.check_not_forked()
        self._mpi = load_mpi()
        self._parent = parent
        self._label = label
        self.rank, self.ranks = parent.Get_rank(), parent.Get_size()
        self._waiter = Waiter(self, settings, crowded=True)
        # Every waiting rank asks the launcher about every other.
        self._look_every = 0.1 + 0.0005 * self.ranks**2
        self._next_look = time.monotonic() + self._look_every
        self._posted = False
        self._patient_until = 0.0
        leaving.free_closed_rings()
        self.comm, request = parent.Idup()
        self._wait(request, self.comm)
        self.comm.Set_errhandler(self._mpi.ERRORS_RETURN)

    def share(self, value: object) -> list[Any]:
        """Every rank's `value`."""
        self._patient_until = time.monotonic() + _STRAGGLER_SECONDS
        own = pickle.dumps(value)
        size, sizes = np.array([len(own)]), np.empty(self.ranks, int)
        self._wait(self.comm.Iallgather(size, sizes), size, sizes)
        pickles = np.empty(sizes.sum(), np.uint8)
        request = self.comm.Iallgatherv([own, self._mpi.BYTE], [pickles, sizes, self._mpi.BYTE])
        self._wait(request, own, pickles)
        return [pickle.loads(each.data) for each in np.split(pickles, sizes.cumsum()[:-1])]

    def host_leader(self) -> int:
        """The lowest rank on this rank's host. It blocks, so ask only when all have arrived."""
        host = self.comm.Split_type(self._mpi.COMM_TYPE_SHARED, self.rank)
        leader = _translate(host, self.comm)[0]
        host.Free()
        return leader

    def activity(self) -> tuple[int, str, bool]:
        return 0, self._label, False

    def check(self, peer: int | None) -> None:
        if time.monotonic() < self._next_look:
            return
        if not self._posted:
            self._posted = True
            self._board.post(self._topic(self.rank), "here")
        if time.monotonic() < self._patient_until:
            return
        reasons = [self._board.read(departure_topic(rank)) for rank in self._world_ranks]
        # Read second: a rank that left because of a failure posted this first.
        if verdict := self._board.read(self._topic("verdict")):
            timed_out, ranks, reason = verdict.split(" ", 2)
            blamed = [int(rank) for rank in ranks.split("_") if rank]
            raise Broken(timed_out == "1", reason, blamed).error(self._label)
        if gone := {rank: reason for rank, reason in enumerate(reasons) if reason}:
            raise Broken.by_leaving(gone).error(self._label)
        self._next_look = time.monotonic() + self._look_every

    def call_roll(self) -> None:
        """Waiting ranks have put their names on the board already."""

    def absent(self, peer: int | None) -> list[int]:
        others = [rank for rank in range(self.ranks) if rank != self.rank]
        if not self._board.available:
            return others if len(others) == 1 else []
        return [rank for rank in others if not self._board.read(self._topic(rank))]

    def _wait(self, request: MPI.Request, *buffers: object) -> None:
        try:
            self._waiter.wait(request, None)
        except BaseException as error:
            # A collective cannot be cancelled.
            leaving.keep_forever((request, buffers))
            if isinstance(error, RingTimeoutError):
                leaving.distrust_finalize()
            if isinstance(error, RingError):
                ranks = "_".join(map(str, error.ranks[:20]))
                verdict = f"{isinstance(error, RingTimeoutError):d} {ranks} {_cause(error)}"
                self._board.post(self._topic("verdict"), verdict)
            raise
        if self._posted:
            self._posted = False
            self._board.remove(self._topic(self.rank), "here")

    @cached_property
    def _board(self) -> Board:
        return Board(self._mpi)

    @cached_property
    def _world_ranks(self) -> list[int]:
        return _translate(self._parent, self._mpi.COMM_WORLD)

    def _topic(self, subject: object) -> str:
        """A rank's presence, or the verdict, in a meeting of these processes."""
        return f"meeting-{zlib.crc32(np.array(self._world_ranks).data)}-{subject}"


def _cause(error: RingError) -> str:
    """The message, less this rank's own call and its place."""
    return str(error)[str(error).find(": rank") + 1 :].strip()


def _translate(comm: MPI.Comm, into: MPI.Comm) -> list[int]:
    source, target = comm.Get_group(), into.Get_group()
    ranks = source.Translate_ranks(None, target)
    source.Free()
    target.Free()
    return ranks
