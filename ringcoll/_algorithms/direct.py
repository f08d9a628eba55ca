"""The ring's result without going round: each phase is one exchange between all ranks.

The terms are added in the ring's order, so the bits are the ring's. An allreduce waits twice where
the ring waits 2(N-1) times, but has N-1 messages in flight where the ring has one.
"""

from ringcoll._algorithms.steps import (
    Position,
    Source,
    Steps,
    receive_keep,
    receive_reduce_keep,
    send,
    send_kept,
)


def reduce_scatter(me: Position) -> Steps:
    for rank in reversed(me.others):
        yield send(rank, rank)
    yield receive_reduce_keep(me.rank, *map(Source, me.others))


def all_gather(me: Position) -> Steps:
    yield send_kept(me.rank, *me.others)
    for rank in me.others:
        yield receive_keep(rank, rank)


def allreduce(me: Position) -> Steps:
    yield from reduce_scatter(me)
    yield from all_gather(me)
