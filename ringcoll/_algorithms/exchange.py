"""The collectives that need no ring: they move each chunk once, or pass one along a chain."""

from ringcoll._algorithms.steps import (
    OWN,
    Position,
    Source,
    Step,
    Steps,
    keep,
    receive_keep,
    receive_keep_send,
    send,
    send_kept,
)


def all_to_all(me: Position, direct: bool) -> Steps:
    """`direct` sends everything before it receives anything."""
    sends = [send(rank, rank) for rank in me.others]
    receives = [Step(me.rank, ((Source(rank),),), place=rank) for rank in reversed(me.others)]
    ahead = len(sends) if direct else 1
    yield from sends[:ahead]
    yield keep(me.rank)
    for index, receive in enumerate(receives):
        yield receive
        yield from sends[ahead + index :][:1]


def broadcast(me: Position, root: int, fan_out: int) -> Steps:
    """Down a tree of hosts, which with a fan-out of 1 is the ring. It enters each host once."""
    first = next(index for index, host in enumerate(me.hosts) if root in host)
    hosts = me.hosts[first:] + me.hosts[:first]
    entries = [root, *(host[0] for host in hosts[1:])]
    here = (me.host - first) % len(hosts)
    if me.rank != entries[here]:
        yield receive_keep(0, entries[here])
        return
    targets = entries[here * fan_out + 1 :][:fan_out]
    targets += [rank for rank in hosts[here] if rank != me.rank]
    if me.rank == root:
        yield keep(0)
        yield send_kept(0, *targets)
    else:
        yield receive_keep_send(0, entries[(here - 1) // fan_out], *targets)


def gather(me: Position, root: int) -> Steps:
    if me.rank == root:
        yield keep(root)
        yield from (receive_keep(rank, rank) for rank in me.others)
    else:
        yield send(me.rank, root)


def scatter(me: Position, root: int) -> Steps:
    if me.rank == root:
        yield from (send(rank, rank) for rank in me.others)
        yield keep(root)
    else:
        yield receive_keep(me.rank, root)


def reduce(me: Position, root: int, reduce_scatter: Steps) -> Steps:
    """A reduce-scatter whose finished chunks go to the root."""
    for step in reduce_scatter:
        finished = step.place is not None and me.rank != root
        yield step._replace(place=None, targets=(root,)) if finished else step
    if me.rank == root:
        yield from (receive_keep(rank, rank) for rank in me.others)


def scan(me: Position, exclusive: bool) -> Steps:
    """In rank order. An exclusive scan's running total travels twice: to extend and to keep."""
    before = (Source(me.rank - 1, terms=me.rank),) if me.rank else ()
    last = me.rank == me.size - 1
    if not exclusive:
        yield Step(0, ((*before, OWN),), 0, () if last else (me.rank + 1,))
        return
    if not last:
        yield Step(0, ((*before, OWN),), None, (me.rank + 1,) * (1 + (me.rank + 2 < me.size)))
    if before:
        yield Step(0, (before,), place=0)
