from collections import defaultdict, deque

import pytest

from ringcoll._algorithms.spread import spread
from ringcoll._algorithms.steps import Position

LAYOUTS = [
    ((0,),),
    (tuple(range(11)),),
    ((0, 2), (1, 3)),
    ((4,), (0, 3, 5), (1, 2)),
    tuple((rank, rank + 9) for rank in range(9)),
]


@pytest.mark.parametrize("hosts", LAYOUTS, ids=str)
def test_every_rank_ends_with_the_row_that_it_expects(hosts):
    ranks = sum(map(len, hosts))
    plans = [spread(Position(rank, hosts)) for rank in range(ranks)]
    rows, wires = [[rank] for rank in range(ranks)], defaultdict(deque)

    def play(rank):
        for targets, sent, source, received in plans[rank][0]:
            assert len(rows[rank]) >= sent
            for target in targets:
                wires[rank, target].append(rows[rank][:sent])
            while received and not wires[source, rank]:
                yield
            if received:
                assert len(wires[source, rank][0]) == received
                rows[rank] += wires[source, rank].popleft()

    players = list(map(play, range(ranks)))
    for player in players * 20:
        next(player, None)
    assert rows == [row for _, row in plans]
    assert all(set(row) == set(range(ranks)) for row in rows) and not any(wires.values())
