import random
from itertools import combinations

import numpy as np

from ringcoll._arrays.overlap import Use, has_conflict, view_of


def random_view(draw, memory):
    matrix = (
        memory.reshape(draw.choice([(6, 8, 10), (12, 4, 10)])) if draw.random() < 0.1 else memory
    )
    index = [
        slice(draw.randrange(n), draw.choice([None, draw.randrange(n)]), draw.choice([1, 3, -2]))
        if draw.random() < 0.3
        else draw.randrange(n)
        for n in matrix.shape
    ]
    index[draw.choice([0, 0, 0, 2])] = slice(None)
    return matrix[tuple(index)]


def test_conflicts_are_those_that_numpy_finds_pair_by_pair():
    draw, memory, verdicts = random.Random(0), np.zeros((6, 8, 10)), set()
    for _ in range(1500):
        views = [random_view(draw, memory) for _ in range(draw.randint(2, 9))]
        uses = [Use(x, view_of(x), draw.random() < 0.4, at) for at, x in enumerate(views)]
        expected = any(
            (a.written or b.written) and np.shares_memory(a.array, b.array)
            for a, b in combinations(uses, 2)
        )
        assert has_conflict(uses) == expected
        verdicts.add(expected)
    assert verdicts == {True, False}
