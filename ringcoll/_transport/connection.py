"""What a ring's ranks settle once: who shares a host, and how they can reach each other."""

from __future__ import annotations

from typing import NoReturn

from ringcoll._algorithms.steps import Position
from ringcoll._errors import RingError, log
from ringcoll._extension import native
from ringcoll._health.deadlines import Waiter
from ringcoll._health.monitor import Monitor
from ringcoll._settings import Settings
from ringcoll._transport.bootstrap import Bootstrap
from ringcoll._transport.limits import SINGLE_COPY_BYTES, limits_for
from ringcoll._transport.shared_files import Unavailable
from ringcoll._transport.shared_memory import allow_single_copy, share_memory
from ringcoll._transport.topology import survey_hosts


class Connection:
    """Every rank comes to the same choices. One that a setting demands and cannot have raises."""

    memory: native.SharedMemory | None = None  # this host's
    whole_memory: native.SharedMemory | None = None  # the same, if the ring has only one host
    # Text, because an exception would keep the first caller's frames alive.
    why_no_shm: str | None = None
    why_no_single_copy: str | None = None

    def __init__(self, bootstrap: Bootstrap, settings: Settings) -> None:
        self.topology = topology = survey_hosts(bootstrap)
        hosts = topology.hosts
        if settings.levels == "flat" and len(hosts) > 1:
            hosts = tuple((rank,) for host in hosts for rank in host)
        self.position = Position(bootstrap.rank, hosts)
        self.monitor = Monitor(bootstrap.comm)
        self.waiter = Waiter(self.monitor, settings, topology.crowded)
        try:
            self._share_memory(bootstrap, settings)
        except Unavailable as cause:
            if settings.link == "shm":
                self._refuse(bootstrap, "link (RINGCOLL_LINK) is shm", cause)
            self.why_no_shm = why = str(cause)
            if len(topology.hosts) < bootstrap.ranks and not bootstrap.rank:
                log.warning("ringcoll: ranks on one host use MPI, not shared memory: %s", why)
        self.limits = limits_for(bootstrap.ranks, settings, bool(self.whole_memory))
        self.link = "shm" if self.whole_memory else "shm+mpi" if self.memory else "mpi"
        try:
            self._allow_single_copy(bootstrap, settings)
        except Unavailable as cause:
            if settings.single_copy == "always":
                self._refuse(bootstrap, "single_copy (RINGCOLL_SINGLE_COPY) is always", cause)
            self.why_no_single_copy = str(cause)

    def _share_memory(self, bootstrap: Bootstrap, settings: Settings) -> None:
        hosts, neighbours = len(self.topology.hosts), self.topology.neighbours
        if settings.link == "mpi":
            return
        if 1 < hosts == bootstrap.ranks:
            raise Unavailable("no two ranks are on one host")
        limits = limits_for(bootstrap.ranks, settings, all_shm=hosts == 1)
        self.memory = share_memory(bootstrap.share, bootstrap.rank, neighbours, limits, self.waiter)
        self.whole_memory = self.memory if hosts == 1 else None

    def _allow_single_copy(self, bootstrap: Bootstrap, settings: Settings) -> None:
        if settings.single_copy == "never":
            raise Unavailable("single_copy (RINGCOLL_SINGLE_COPY) is never")
        if not self.whole_memory:
            raise Unavailable("it needs all ranks on one host, with shared memory")
        from_bytes = 0 if settings.single_copy == "always" else SINGLE_COPY_BYTES
        allow_single_copy(self.whole_memory, bootstrap.share, from_bytes)

    def _refuse(self, bootstrap: Bootstrap, demand: str, cause: Unavailable) -> NoReturn:
        if self.memory:
            self.memory.close()
        bootstrap.fail_together(RingError(f"{demand}, but {cause}", cause.ranks))
