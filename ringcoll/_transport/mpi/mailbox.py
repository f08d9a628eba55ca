"""Values from any rank of the world to any other, on a communicator of their own."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

from ringcoll._runtime.lock import Lock
from ringcoll._settings import Settings
from ringcoll._transport.mpi.library import load_mpi, world_of
from ringcoll._transport.mpi.rendezvous import MpiRendezvous


class Mailbox:
    """Sends and receives start inside `extend`, where no signal handler can run and lose one."""

    def __init__(self, settings: Settings, label: str) -> None:
        # As a reset does, it meets only its like, and ends a first call that another rank is in.
        with MpiRendezvous(world_of(load_mpi()), resets=True) as rendezvous:
            self._comm = rendezvous.meet(settings, label).comm
        self.rank, self.ranks = rendezvous.rank, rendezvous.ranks
        self._sends: deque[Any] = deque()
        self._arrivals: deque[bytes] = deque()
        self._lock = Lock()

    def send(self, ranks: Iterable[int], value: object) -> None:
        pickled = pickle.dumps((self.rank, value))
        self._sends.extend(map(self._comm.isend, repeat(pickled), ranks))

    def receive(self, take: Callable[[int, Any], None]) -> bool:
        """Pass on each sender and value, some twice after an interrupt. True if all was sent."""
        comm, sends, arrivals = self._comm, self._sends, self._arrivals
        with self._lock:
            # Open MPI's probe looks first and makes progress afterwards.
            while arrivals or comm.Iprobe() or comm.Iprobe():
                if not arrivals:
                    arrivals.extend(map(comm.recv, [None]))
                take(*pickle.loads(arrivals[0]))
                arrivals.popleft()
            while sends and sends[0].Test():
                sends.popleft()
            return not sends

    def abort(self, status: int) -> None:
        world_of(load_mpi()).Abort(status)
