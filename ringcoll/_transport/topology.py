"""Which ranks share a host, and the ring order that follows."""

import os
import socket
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ringcoll._runtime.cores import allowed_cpus, quota_cores
from ringcoll._transport.interfaces import Rendezvous


class Topology(NamedTuple):
    hosts: tuple[tuple[int, ...], ...]  # each host's ranks, in the ring's order
    neighbours: tuple[int, ...]  # the one of those that this rank is in
    sharers: int  # how many ranks run on this machine
    cores: float  # that they have between them

    @property
    def crowded(self) -> bool:
        return self.sharers > self.cores


class _Place(NamedTuple):
    machine: tuple[str, str]
    network: str
    may_pretend: bool
    cpus: set[int]


@cache
def surroundings() -> tuple[tuple[str, str], str, float]:
    """The machine, the network and the CPU quota. Reading them takes half a millisecond."""
    boot = network = ""
    with suppress(FileNotFoundError, PermissionError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        network = os.readlink("/proc/self/ns/net")
    return (socket.gethostname(), boot), network, quota_cores()


def survey_hosts(rendezvous: Rendezvous) -> Topology:
    machine, network, quota = surroundings()
    here = _Place(machine, network, rendezvous.may_pretend, allowed_cpus())
    places = list(map(_Place._make, rendezvous.share(tuple(here))))
    # Finding MPI's own hosts has no deadline, so it is left out unless they may differ from these.
    pretends = all(place.may_pretend and place[:2] == here[:2] for place in places)
    leaders = rendezvous.share(rendezvous.host_leader()) if pretends else [0] * len(places)
    first: dict[object, int] = {}
    keys = [
        (first.setdefault((place.machine, place.network), rank), leaders[rank])
        for rank, place in enumerate(places)
    ]
    order = sorted(range(rendezvous.ranks), key=keys.__getitem__)
    hosts = tuple(tuple(ranks) for _, ranks in groupby(order, keys.__getitem__))
    # A launcher may have bound each rank to its own cores.
    cpus = [place.cpus for place in places if place.machine == here.machine]
    neighbours = next(host for host in hosts if rendezvous.rank in host)
    return Topology(hosts, neighbours, len(cpus), min(len(set().union(*cpus)), quota))
