"""The ring. Each rank receives only from its left, and sends only to its right.

Each of the N ranks cuts its data into N chunks. `me.behind(k)` is the rank k places to the left,
and also the number of that rank's chunk, which is each step's first argument. `terms` counts the
ranks that have added to what arrives. _transport/transport.py carries these steps out, once
schedule.py has merged each `send_kept` into the step before it.
"""

from ringcoll._algorithms.steps import (
    Position,
    Source,
    Steps,
    receive_keep,
    receive_keep_send,
    receive_reduce_keep,
    receive_reduce_send,
    send,
    send_kept,
)


def reduce_scatter(me: Position) -> Steps:
    """Chunk c starts to the right of rank c, gains a term at each stop, and ends on rank c."""
    yield send(me.behind(1), me.right)
    for hop in range(2, me.size):
        yield receive_reduce_send(me.behind(hop), Source(me.left, terms=hop - 1), me.right)
    yield receive_reduce_keep(me.rank, Source(me.left, terms=me.size - 1))


def all_gather(me: Position) -> Steps:
    """Chunk c starts on rank c, which has just kept it, and is kept at each stop."""
    yield send_kept(me.rank, me.right)
    for hop in range(1, me.size - 1):
        yield receive_keep_send(me.behind(hop), me.left, me.right)
    yield receive_keep(me.behind(me.size - 1), me.left)


def allreduce(me: Position) -> Steps:
    yield from reduce_scatter(me)
    yield from all_gather(me)
