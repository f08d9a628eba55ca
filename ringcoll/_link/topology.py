"""Which ranks share a host, and the ring order that follows."""

from typing import NamedTuple

from ringcoll._link.cores import allowed_cpus, quota_cores
from ringcoll._link.meeting import Meeting


class Topology(NamedTuple):
    order: tuple[int, ...]  # each host's ranks are neighbours, so the ring enters it once
    neighbours: list[int]  # the ranks on this host, this one included
    cores: float  # that they have between them

    @property
    def crowded(self) -> bool:
        return len(self.neighbours) > self.cores


def survey_hosts(meeting: Meeting) -> Topology:
    leaders, cpus = zip(*meeting.share((meeting.host_leader(), allowed_cpus())))
    ranks = range(meeting.ranks)
    neighbours = [rank for rank in ranks if leaders[rank] == leaders[meeting.rank]]
    # A launcher may have bound each rank to its own cores.
    cores = min(len(set().union(*(cpus[rank] for rank in neighbours))), quota_cores())
    return Topology(tuple(sorted(ranks, key=leaders.__getitem__)), neighbours, cores)
