"""How a call's opening gets every rank's block to every other rank, in about log2(hosts) hops.

A rank keeps its blocks in a row: its own, then those that it has received. Each host's first rank
collects its host's, those ranks run Bruck's all-gather, and each hands the whole row back.
"""

from typing import NamedTuple

from ringcoll._algorithms.steps import Position


class Hop(NamedTuple):
    """Send the row's first blocks to each target, and add the source's blocks to the row."""

    targets: tuple[int, ...]
    sent: int
    source: int | None = None
    received: int = 0


def spread(me: Position) -> tuple[list[Hop], list[int]]:
    """The hops, and whose each block of the finished row is."""
    hosts = me.hosts if len(me.hosts) > 1 else tuple((rank,) for rank in me.order)
    here = next(index for index, host in enumerate(hosts) if me.rank in host)
    hosts = hosts[here:] + hosts[:here]
    row = [rank for host in hosts for rank in host]
    leader, members = row[0], hosts[0][1:]
    if me.rank != leader:
        return [Hop((leader,), 1, leader, me.size)], [me.rank, *row]
    hops = [Hop((), 0, member, 1) for member in members]
    distance = 1
    while distance < len(hosts):
        count = min(distance, len(hosts) - distance)
        sent, received = (sum(map(len, hosts[at : at + count])) for at in (0, distance))
        hops.append(Hop((hosts[-distance][0],), sent, hosts[distance][0], received))
        distance *= 2
    return [*hops, Hop(members, me.size)] if members else hops, row
