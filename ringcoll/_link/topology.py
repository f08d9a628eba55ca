"""Which ranks share a host, and the ring order that follows."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ringcoll._link.cores import allowed_cpus, quota_cores
from ringcoll._link.meeting import Meeting


class Topology(NamedTuple):
    order: tuple[int, ...]  # each host's ranks are neighbours, so the ring enters it once
    hosts: int
    local_ranks: list[int]  # those on this rank's host, as MPI sees it
    sharers: int  # how many ranks run on this machine
    cores: float  # that they have between them

    @property
    def crowded(self) -> bool:
        return self.sharers > self.cores


class _Place(NamedTuple):
    machine: tuple[str, str]
    network: str
    leader: int
    cpus: set[int]


def survey_hosts(meeting: Meeting) -> Topology:
    boot = network = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        network = os.readlink("/proc/self/ns/net")
    here = _Place((socket.gethostname(), boot), network, meeting.host_leader(), allowed_cpus())
    places: list[_Place] = meeting.share(here)
    # MPICH takes a host that is listed twice for two hosts, so MPI's word is not enough.
    first: dict[object, int] = {}
    keys = [
        (first.setdefault((place.machine, place.network), rank), place.leader)
        for rank, place in enumerate(places)
    ]
    # A launcher may have bound each rank to its own cores.
    cpus = [place.cpus for place in places if place.machine == here.machine]
    return Topology(
        tuple(sorted(range(meeting.ranks), key=keys.__getitem__)),
        len({place.leader for place in places}),
        [rank for rank, place in enumerate(places) if place.leader == here.leader],
        len(cpus),
        min(len(set().union(*cpus)), quota_cores()),
    )
