"""What a ring's ranks settle once: who shares a host, and how they can reach each other."""

from __future__ import annotations

from typing import NoReturn

from ringcoll._algorithms.steps import Position
from ringcoll._errors import RingError, log
from ringcoll._extension import native
from ringcoll._health.deadlines import Waiter
from ringcoll._health.monitor import Monitor
from ringcoll._settings import Settings
from ringcoll._transport.interfaces import Rendezvous
from ringcoll._transport.limits import limits_for, methods_for
from ringcoll._transport.shared_files import Unavailable
from ringcoll._transport.shared_memory import allow_single_copy, share_memory
from ringcoll._transport.topology import survey_hosts


class Connection:
    """Every rank comes to the same choices. One that a setting demands and cannot have raises."""

    memory: native.SharedMemory | None = None  # this host's
    single_host_memory: native.SharedMemory | None = None  # the same, if the ring has only one host
    # Text, because an exception would keep the first caller's frames alive.
    why_no_shm: str | None = None
    why_no_single_copy: str | None = None

    def __init__(self, rendezvous: Rendezvous, monitor: Monitor, settings: Settings) -> None:
        self.topology = topology = survey_hosts(rendezvous)
        hosts = topology.hosts
        self.on_host = Position(rendezvous.rank, hosts)
        if settings.levels == "flat" and len(hosts) > 1:
            hosts = tuple((rank,) for host in hosts for rank in host)
        self.position = Position(rendezvous.rank, hosts)
        self.waiter = Waiter(monitor, settings, rendezvous.progress(topology.crowded))
        try:
            self._share_memory(rendezvous, monitor, settings)
        except Unavailable as cause:
            if not rendezvous.has_mpi:
                message = f"a ring without MPI needs shared memory, but {cause}"
                rendezvous.fail_together(Unavailable(message, cause.ranks))
            if settings.link == "shm":
                self._refuse(rendezvous, "link (RINGCOLL_LINK) is shm", cause)
            self.why_no_shm = why = str(cause)
            if len(topology.hosts) < rendezvous.ranks and not rendezvous.rank:
                log.warning("ringcoll: ranks on one host use MPI, not shared memory: %s", why)
        self.limits = limits_for(rendezvous.ranks, settings, bool(self.single_host_memory))
        self.link = "shm" if self.single_host_memory else "shm+mpi" if self.memory else "mpi"
        try:
            self._allow_single_copy(rendezvous, settings)
        except Unavailable as cause:
            if settings.single_copy == "always":
                self._refuse(rendezvous, "single_copy (RINGCOLL_SINGLE_COPY) is always", cause)
            self.why_no_single_copy = str(cause)
        if memory := self.single_host_memory:
            memory.methods = methods_for(settings, not self.why_no_single_copy)
            memory.keeps_segments = bool(settings.segment_bytes)

    def _share_memory(self, rendezvous: Rendezvous, monitor: Monitor, settings: Settings) -> None:
        hosts, neighbours = len(self.topology.hosts), self.topology.neighbours
        if settings.link == "mpi":
            if not rendezvous.has_mpi:
                raise Unavailable("link (RINGCOLL_LINK) is mpi")
            return
        if 1 < hosts == rendezvous.ranks:
            raise Unavailable("no two ranks are on one host")
        limits = limits_for(rendezvous.ranks, settings, all_shm=hosts == 1)
        self.memory = share_memory(rendezvous.share, monitor, neighbours, limits, self.waiter)
        self.single_host_memory = self.memory if hosts == 1 else None

    def _allow_single_copy(self, rendezvous: Rendezvous, settings: Settings) -> None:
        if settings.single_copy == "never":
            raise Unavailable("single_copy (RINGCOLL_SINGLE_COPY) is never")
        if not self.single_host_memory:
            raise Unavailable("it needs all ranks on one host, with shared memory")
        allow_single_copy(self.single_host_memory, rendezvous.share)

    def _refuse(self, rendezvous: Rendezvous, demand: str, cause: Unavailable) -> NoReturn:
        if self.memory:
            self.memory.close()
        rendezvous.fail_together(RingError(f"{demand}, but {cause}", cause.ranks))
