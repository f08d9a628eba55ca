"""Hosts first: each host sums its ranks' terms, and only those sums cross the network.

Every chunk has a delegate on each host, which sums the host's terms as a ring of that host would,
sends the chunk on, and shares the result within the host. The hosts' sums are added in the order of
a ring of hosts. They travel round that ring, or with `direct` straight to the chunk's owner.
"""

from collections.abc import Iterator

from ringcoll._algorithms.steps import (
    Position,
    Source,
    Step,
    Steps,
    Terms,
    ending_on,
    receive_keep,
    receive_keep_send,
    send,
    send_kept,
    terms_of,
)

HostRanks = tuple[int, ...]


def reduce_scatter(me: Position, direct: bool) -> Steps:
    hosts = _hosts_from_here(me)
    here = hosts[0]
    for hop in range(1, len(hosts) + 1):
        owners = hosts[-hop]
        for batch in _batches(owners, here):
            yield from (send(chunk, rank) for rank, chunk in batch.items() if rank != me.rank)
            if (chunk := batch.get(me.rank)) is None:
                continue
            local, index = terms_of(ending_on(me.rank, here), me), owners.index(chunk)
            earlier = hosts[len(hosts) - hop + 1 :]  # those that the ring has passed
            sums: list[Terms] = []
            if direct and owners is here:
                sums = [(Source(_delegate(host, index), len(host)),) for host in earlier]
            elif earlier and not direct:
                sums = [(Source(_delegate(earlier[-1], index), sum(map(len, earlier))),)]
            if owners is here:
                yield Step(chunk, (*sums, local), place=chunk)
            else:
                target = chunk if direct else _delegate(hosts[1], index)
                yield Step(chunk, (*sums, local), targets=(target,))


def all_gather(me: Position, direct: bool) -> Steps:
    hosts = _hosts_from_here(me)
    here = hosts[0]
    neighbours = [rank for rank in here if rank != me.rank]
    for hop in range(len(hosts)):
        owners = hosts[-hop]
        onwards = hosts[1:2] if hop < len(hosts) - 1 else []
        if direct:
            onwards = [] if hop else hosts[1:]
        for batch in _batches(owners, here):
            if (chunk := batch.get(me.rank)) is not None:
                index = owners.index(chunk)
                targets = [*(_delegate(host, index) for host in onwards), *neighbours]
                source = chunk if direct else _delegate(hosts[-1], index)
                yield (
                    receive_keep_send(chunk, source, *targets)
                    if hop
                    else send_kept(chunk, *targets)
                )
            yield from (receive_keep(c, rank) for rank, c in batch.items() if rank != me.rank)


def allreduce(me: Position, direct: bool) -> Steps:
    yield from reduce_scatter(me, direct)
    yield from all_gather(me, direct)


def order_of(chunk: int, hosts: tuple[HostRanks, ...]) -> list[HostRanks]:
    """The terms of a chunk, host by host, in the order in which they are added."""
    owner = next(index for index, host in enumerate(hosts) if chunk in host)
    index = hosts[owner].index(chunk)
    visited = hosts[owner + 1 :] + hosts[: owner + 1]
    return [ending_on(_delegate(host, index), host) for host in visited]


def _hosts_from_here(me: Position) -> list[HostRanks]:
    """Index 1 is the next host to the right, and index -k is k hosts to the left."""
    return [*me.hosts[me.host :], *me.hosts[: me.host]]


def _delegate(host: HostRanks, index: int) -> int:
    """For the chunk whose owner has this index within its own host."""
    return host[index % len(host)]


def _batches(chunks: HostRanks, here: HostRanks) -> Iterator[dict[int, int]]:
    """Chunks by their delegates on this host, which has several batches if it is the smaller."""
    for first in range(0, len(chunks), len(here)):
        yield dict(zip(here, chunks[first:]))
