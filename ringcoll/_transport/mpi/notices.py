"""Notices as tagged messages, and the requests that a failed call leaves behind."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from ringcoll._health.notices import Notice
from ringcoll._runtime.lock import Lock
from ringcoll._transport.mpi.library import MessageTag, load_mpi

if TYPE_CHECKING:
    from mpi4py import MPI


class MpiNotices:
    """They are the last to use the ring's private communicator, and so they free it."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self._mpi = comm, load_mpi()
        self.rank, self.ranks = comm.Get_rank(), comm.Get_size()
        # Each with whatever owns the memory that MPI may still read or write for it.
        self._unfinished: list[tuple[MPI.Request, object]] = []
        self._lock, self._holders, self._kept = Lock(), 1, list[MpiNotices]()
        self.on_stop: list[Callable[[], None]] = []  # of whatever else sends on the communicator
        self._probe = partial(comm.Iprobe, self._mpi.ANY_SOURCE, MessageTag.NOTICE)

    def tell(self, ranks: Iterable[int], notice: Notice) -> None:
        for rank in ranks:
            with suppress(self._mpi.Exception):  # the rank may be dead or out of reach
                self.finish_later([self.comm.Isend(pickle.dumps(notice), rank, MessageTag.NOTICE)])

    def has_arrivals(self) -> bool:
        return self._probe() or self._probe()  # twice, as in `_probed`

    def arrivals(self) -> Iterator[tuple[int, Notice]]:
        for message, status in self._probed(MessageTag.NOTICE):
            message.Recv(pickled := bytearray(status.Get_count()))
            yield status.Get_source(), pickle.loads(pickled)

    def stop_messages(self) -> None:
        while self.on_stop:
            self.on_stop.pop()()

    def finish_later(self, requests: Iterable[MPI.Request], memory: object = None) -> None:
        """For requests that nothing waits for any more. `memory` is kept until they have ended."""
        with self._lock:
            self._unfinished += [(request, memory) for request in requests]

    def settle(self, is_broken: bool, is_deserted: bool) -> bool:
        """A sender cannot let go of its array until the message has been received."""
        with self._lock:
            tag = self._mpi.ANY_TAG if is_deserted else MessageTag.SEGMENT
            for message, status in self._probed(tag) if is_broken or is_deserted else ():
                buffer = bytearray(status.Get_count())
                self._unfinished.extend(zip(map(message.Irecv, [buffer]), [None]))  # with no gap
            self._unfinished = [each for each in self._unfinished if not self._has_ended(each[0])]
            return not self._unfinished

    def keep(self, other: MpiNotices) -> None:
        """The other's communicator is not freed before this one."""
        other._holders += 1
        self._kept.append(other)

    def close(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.comm.Free()
            for other in self._kept:
                other.close()

    def _probed(self, tag: int) -> Iterator[tuple[MPI.Message, Any]]:
        status = self._mpi.Status()
        probe = partial(self.comm.Improbe, tag=tag, status=status)
        # Open MPI's probe looks first and makes progress afterwards, so a miss needs a second look.
        while message := probe() or probe():
            yield message, status

    def _has_ended(self, request: MPI.Request) -> bool:
        with suppress(self._mpi.Exception):  # its peer may be dead
            if not request.Test():
                return False
        request.free()  # if it is persistent: MPICH complains at exit about those
        return True
