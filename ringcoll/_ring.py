"""Ring, and the ring that each communicator gets on first use."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ringcoll._calls.functions import Function
from ringcoll._communicator import Communicator, Stats
from ringcoll._errors import CALL_RESET, RESETTING, RingError, is_in_step, summarize
from ringcoll._health.notices import Left
from ringcoll._runtime.launcher import parent_place
from ringcoll._runtime.lock import Lock
from ringcoll._transport.mpi.communicators import intracomm, when_freed
from ringcoll._transport.mpi.notices import MpiNotices
from ringcoll._transport.mpi.rendezvous import MpiRendezvous

if TYPE_CHECKING:
    from mpi4py import MPI


class Ring:
    """A ring with its own settings and statistics. Pass it to a collective as `comm=`.

    Every rank of `comm` makes it together. A setting left as None comes from the environment:
    RINGCOLL_TIMEOUT for `timeout`, and so on.

    Parameters
    ----------
    comm : MPI.Comm or Ring, optional
        The world by default.
    timeout, warn_after : float, optional
        Seconds of waiting before an error (1800) and before a warning (60). 0 means never.
    link : "auto", "shm" or "mpi", optional
        Whether a host's ranks use shared memory.
    kernels : "auto" or "numpy", optional
        Whether to do without the C loops.
    segment_bytes : int, optional
        The most data in one message.
    algorithm : "auto", "ring" or "direct", optional
        Forces one at every size. The bits are the same.
    levels : "auto" or "flat", optional
        "flat" does not add each host's terms first, which changes the order of the sum.
    single_copy : "auto", "always" or "never", optional
        Whether ranks read each other's arrays with `process_vm_readv`.

    Raises
    ------
    TypeError, ValueError
        For a bad setting. The other ranks get a `PeerError`.
    MismatchError
        If the ranks differ in a setting other than the timeouts and `kernels`.
    RingError
        If a rank does not come, or a setting demands what the system cannot give.

    Examples
    --------
    On two ranks:

    >>> with rc.Ring(timeout=120) as ring:
    ...     rc.allreduce(1.0, comm=ring), ring.stats.calls
    (2.0, 1)
    """

    __module__ = "ringcoll"

    def __init__(
        self,
        comm: MPI.Comm | Ring | None = None,
        *,
        timeout: float | None = None,
        warn_after: float | None = None,
        link: str | None = None,
        kernels: str | None = None,
        segment_bytes: int | None = None,
        algorithm: str | None = None,
        levels: str | None = None,
        single_copy: str | None = None,
    ) -> None:
        settings = {
            "timeout": timeout,
            "warn_after": warn_after,
            "link": link,
            "kernels": kernels,
            "segment_bytes": segment_bytes,
            "algorithm": algorithm,
            "levels": levels,
            "single_copy": single_copy,
        }
        self._followers: list[weakref.WeakMethod[Callable[[], None]]] = []  # to call after a reset
        self._connect(MpiRendezvous(mpi_comm_of(comm)), settings, "Ring()")
        self._first: MpiNotices = self._rendezvous.notices
        _rings[self] = self._communicator.name

    @property
    def stats(self) -> Stats:
        """As `ringcoll.stats` gives them."""
        return self._communicator.stats()

    def close(self) -> None:
        """Free the ring's communicator and buffers. Pending calls fail, and it waits for nobody."""
        self._communicator.close()
        self._finalizer.detach()  # Python would drop an interrupt that arrived in it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        """A block that ends without an exception lets its submitted calls finish."""
        try:
            if kind is None:
                self._communicator.drain()
        finally:
            self.close()

    def _connect(self, rendezvous: MpiRendezvous, given: Mapping[str, object], label: str) -> None:
        with rendezvous:
            communicator = Communicator(rendezvous, given, label)
            if hasattr(self, "_first"):
                rendezvous.notices.keep(self._first)
            finalizer = weakref.finalize(self, communicator.close)
            finalizer.atexit = False
        self._communicator, self._rendezvous, self._finalizer = communicator, rendezvous, finalizer

    def _reset(self) -> None:
        """The ranks meet on the first private communicator. The user's may have been freed, and an
        interrupted reset may have left them with different later ones."""
        old, finalizer = self._communicator, self._finalizer
        old.halt(RESETTING)

        def away() -> dict[int, Left]:
            return {r: left for r, left in old.monitor.away().items() if left.reason != RESETTING}

        rendezvous = MpiRendezvous(self._first.comm, resets=True, away=away)
        self._connect(rendezvous, old.settings._asdict(), "reset")
        old.close(RESETTING)
        finalizer.detach()
        for follower in self._followers:
            if follow := follower():
                follow()


class _Attachment:
    """Where an MPI communicator keeps its ring."""

    def __init__(self) -> None:
        self.communicator: Communicator | None = None
        self.call: Callable[..., Any] | None = None  # the communicator's, but quicker from here
        self._connecting = Lock()
        self._never_made: tuple[str, list[int]] | None = None  # why, and the ranks at fault

    def connect(self, comm: MPI.Intracomm, label: str, resets: bool = False) -> Communicator:
        with self._connecting:
            if self._never_made and not resets:
                reason, ranks = self._never_made
                message = f"this communicator's ring was never made: {reason}. {CALL_RESET}"
                raise RingError(message, ranks)
            if not self.communicator:
                self._never_made = None
                with MpiRendezvous(comm, resets) as rendezvous:
                    self.communicator = Communicator(rendezvous, {}, label)
            self.call = self.communicator.call
            return self.communicator

    def drop(self) -> None:
        """Close the ring. A call is refused until the ranks have reset it."""
        if old := self.communicator:
            old.halt(RESETTING)
            self._never_made = "its reset has not finished", []
            self.communicator = self.call = None
            old.close(RESETTING)

    def give_up(self, error: BaseException) -> None:
        if self.communicator:
            self.communicator.abandon(error)
        self._never_made = self._never_made or (summarize(error), getattr(error, "ranks", []))


world = _Attachment()
_attachments: dict[object, _Attachment] = {}  # by handle, which is quicker than asking MPI
_attaching = Lock()
_rings: weakref.WeakKeyDictionary[Ring, str] = weakref.WeakKeyDictionary()  # their first names


def _detach(handle: int) -> None:
    attachment = _attachments.pop(handle, None)  # an interrupt may have kept it from being listed
    if attachment and (communicator := attachment.communicator):
        attachment.call = None
        communicator.drain()
        communicator.close()


def mpi_comm_of(comm: object) -> MPI.Intracomm:
    if not isinstance(comm, Ring):
        return intracomm(comm)
    comm._communicator.life.check_open()
    return comm._rendezvous.comm


def place_in(comm: object) -> tuple[int, int]:
    """This process's rank, and how many there are. It waits for no other rank."""
    if isinstance(comm, Ring):
        return comm._communicator.rank, comm._communicator.size
    if comm is None and (place := parent_place()):
        return place
    return (parent := intracomm(comm)).rank, parent.size


def way_in(comm: object, doing: str, name: object) -> Callable[..., Any]:
    return (comm._communicator if type(comm) is Ring else communicator_for(comm, doing, name)).call


def communicator_for(comm: object, doing: str, name: object = None) -> Communicator:
    """The call is named in case it is the first, and has to wait for the ring to be made."""
    if isinstance(comm, Ring):
        return comm._communicator
    attachment = world if comm is None else _attachments.get(getattr(comm, "handle", None))
    if attachment and attachment.communicator:
        return attachment.communicator
    return _connect(comm, attachment, Function(doing, None).label(name))


def attachment_of(comm: MPI.Intracomm, doing: str) -> _Attachment:
    """Its `call` is None whenever the ring has to be looked up again."""
    communicator_for(comm, doing)
    return _attachments[comm.handle]


def reset_ring(comm: object) -> None:
    if isinstance(comm, Ring):
        comm._reset()
        return
    if attachment := _attachments.get(intracomm(comm).handle):
        attachment.drop()
    _connect(comm, attachment, "reset", resets=True)


def rings_made() -> dict[str, Ring]:
    """The program's Ring objects, by a name that all their ranks share, whatever the resets."""
    return {name: ring for ring, name in list(_rings.items())}


def start_afresh(names: Container[str]) -> None:
    """For communicators with one of these rings or none, the next call makes a new one. All their
    ranks must do this, and none may make a call before all have ended their earlier ones."""
    for attachment in list(_attachments.values()):
        if attachment.communicator and attachment.communicator.name in names:
            attachment.drop()
        if not attachment.communicator:
            attachment._never_made = None


def _connect(
    comm: object, attachment: _Attachment | None, label: str, resets: bool = False
) -> Communicator:
    parent = None
    try:
        parent = intracomm(comm)
        with _attaching:
            attachment = _attachments.get(parent.handle)
            if attachment is None:
                attachment = world if parent == intracomm(None) else _Attachment()
                when_freed(parent, partial(_detach, parent.handle))
                _attachments[parent.handle] = attachment
        return attachment.connect(parent, label, resets)
    except BaseException as error:
        # The other ranks may yet finish this attempt, and pair their first call with the second.
        lacks_mpi = parent is None and isinstance(error, RingError)
        if attachment and not (lacks_mpi or is_in_step(error)):
            attachment.give_up(error)
        raise
