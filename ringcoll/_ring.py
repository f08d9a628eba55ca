"""Ring, and the ring that each communicator gets on first use."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from ringcoll._calls.functions import Function
from ringcoll._communicator import Communicator, Stats
from ringcoll._errors import CALL_RESET, RESETTING, RingError, is_in_step, summarize
from ringcoll._health.exits import reason_for
from ringcoll._health.notices import Left
from ringcoll._origins import claim_torchrun_rank, in_store, in_torchrun_job
from ringcoll._runtime.launcher import parent_place, torchrun_place
from ringcoll._runtime.lock import Lock
from ringcoll._transport.interfaces import Rendezvous
from ringcoll._transport.mpi.communicators import comm_of_members, intracomm, when_freed
from ringcoll._transport.mpi.rendezvous import MpiRendezvous
from ringcoll._transport.store.rendezvous import StoreRendezvous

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
        self._make(_rendezvous_on(comm), settings, "Ring()")

    @classmethod
    def from_store(
        cls, store: str | os.PathLike[str] | Any, rank: int, size: int, **settings: Any
    ) -> Self:
        """A ring of processes on one host, however they were started. It loads no MPI.

        Parameters
        ----------
        store : path or torch.distributed.Store
            Where the ranks find each other: a folder, which is made if it is missing, or any
            object with the `append` and `compare_set` of torch's stores. Rings may use it in turn.
        rank, size : int
            This process's number, from 0, and how many there are.
        **settings
            Those of `Ring`.

        Raises
        ------
        TypeError, ValueError, OSError
            For bad arguments, or a folder that cannot be used.
        MismatchError
            If two processes have the same rank, or the sizes or the settings differ.
        RingError
            If a rank does not come, or the ranks cannot share memory.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder, rc.Ring.from_store(folder, 0, 1) as ring:
        ...     rc.size(ring)
        1
        """
        if unknown := settings.keys() - cls.__init__.__kwdefaults__:  # type: ignore[operator]
            raise TypeError(
                f"Ring.from_store() got an unexpected keyword argument {min(unknown)!r}"
            )
        return cls._on(in_store(store, rank, size), settings, "Ring.from_store()")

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

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A block that ends without an exception lets its submitted calls finish."""
        try:
            if kind is None:
                self._communicator.drain()
            elif isinstance(error, Exception):
                self._communicator.close(f"closed the ring, having {reason_for(error)}")
        finally:
            self.close()

    @classmethod
    def _on(cls, rendezvous: Rendezvous, given: Mapping[str, object], label: str) -> Self:
        ring = cls.__new__(cls)
        ring._make(rendezvous, given, label)
        return ring

    def _make(self, rendezvous: Rendezvous, given: Mapping[str, object], label: str) -> None:
        self._followers: list[weakref.WeakMethod[Callable[[], None]]] = []  # to call after a reset
        self._connect(rendezvous, given, label)
        _rings[self] = self._communicator.name

    def _connect(self, rendezvous: Rendezvous, given: Mapping[str, object], label: str) -> None:
        with rendezvous:
            communicator = Communicator(rendezvous, given, label)
            finalizer = weakref.finalize(self, communicator.close)
            finalizer.atexit = False
        self._communicator, self._rendezvous, self._finalizer = communicator, rendezvous, finalizer

    def _reset(self) -> None:
        old, finalizer = self._communicator, self._finalizer
        old.halt(RESETTING)

        def away() -> dict[int, Left]:
            return {r: left for r, left in old.monitor.away().items() if left.reason != RESETTING}

        self._connect(self._rendezvous.for_reset(away), old.settings._asdict(), "reset")
        old.close(RESETTING)
        finalizer.detach()
        for follower in self._followers:
            if follow := follower():
                follow()


class _Attachment:
    """Where an MPI communicator, or the world, keeps its ring."""

    def __init__(self) -> None:
        self.communicator: Communicator | None = None
        self.call: Callable[..., Any] | None = None  # the communicator's, but quicker from here
        self._connecting = Lock()
        self._never_made: tuple[str, list[int]] | None = None  # why, and the ranks at fault

    def connect(
        self, rendezvous: Callable[[], Rendezvous], label: str, resets: bool
    ) -> Communicator:
        with self._connecting:
            if self._never_made and not resets:
                reason, ranks = self._never_made
                message = f"this communicator's ring was never made: {reason}. {CALL_RESET}"
                raise RingError(message, ranks)
            if not self.communicator:
                self._never_made = None
                with rendezvous() as meeting:
                    self.communicator = Communicator(meeting, {}, label)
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
    if not isinstance(comm._rendezvous, MpiRendezvous):
        raise RingError("this needs an MPI communicator, and the ring was made without MPI")
    return comm._rendezvous.comm


def _rendezvous_on(comm: object, members: list[int] | None = None) -> Rendezvous:
    """For a new Ring. Only one that has no MPI takes `members`."""
    if isinstance(comm, Ring) and isinstance(parent := comm._rendezvous, StoreRendezvous):
        comm._communicator.life.check_open()
        ranks = members or list(range(parent.ranks))
        return parent.for_members(ranks, comm._communicator.monitor.away)
    if comm is None and torchrun_place():
        return in_torchrun_job("Ring")
    return MpiRendezvous(mpi_comm_of(comm))


def ring_of_members(parent: object, members: list[int], **settings: Any) -> Ring:
    """A ring of some of `parent`'s ranks, in the order given. Only they call this, once
    they have met: MPI would wait for a late one without a word."""
    if isinstance(parent, Ring) and not parent._rendezvous.has_mpi:
        return Ring._on(_rendezvous_on(parent, members), settings, "Ring()")
    with comm_of_members(mpi_comm_of(parent), members) as comm:
        return Ring(comm, **settings)


def place_in(comm: object) -> tuple[int, int]:
    """This process's rank, and how many there are. It waits for no other rank."""
    if isinstance(comm, Ring):
        return comm._communicator.rank, comm._communicator.size
    if comm is None and (place := parent_place() or claim_torchrun_rank()):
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
    has_no_mpi = comm is None and torchrun_place()
    if attachment := world if has_no_mpi else _attachments.get(intracomm(comm).handle):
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
    rendezvous: Callable[[], Rendezvous] | None = None
    try:
        if comm is None and torchrun_place():
            meeting = in_torchrun_job("reset" if resets else "world")
            return world.connect(rendezvous := lambda: meeting, label, resets)
        parent = intracomm(comm)
        rendezvous = partial(MpiRendezvous, parent, resets)
        with _attaching:
            attachment = _attachments.get(parent.handle)
            if attachment is None:
                is_world = parent == intracomm(None) and not torchrun_place()
                attachment = world if is_world else _Attachment()
                when_freed(parent, partial(_detach, parent.handle))
                _attachments[parent.handle] = attachment
        return attachment.connect(rendezvous, label, resets)
    except BaseException as error:
        # The other ranks may yet finish this attempt, and pair their first call with the second.
        cannot_start = rendezvous is None and isinstance(error, RingError)
        if attachment and not (cannot_start or is_in_step(error)):
            attachment.give_up(error)
        raise
