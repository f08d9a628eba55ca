"""Whether the cost of a grouped call is linear in its tensors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

import ringcoll as rc
from ringcoll._arrays.elements import Array
from ringcoll._bench.timing import Timed, race
from ringcoll._transport.mpi.library import load_mpi


class GroupRow(NamedTuple):
    """The time per tensor, in a group of few and in one of ten times as many."""

    group: str
    few_ns: float
    many_ns: float
    wrong: int  # tensors


def measure_groups(samples: int) -> Iterator[GroupRow]:
    tensors = ([np.zeros(4, np.float32) for _ in range(count)] for count in (5000, 50000))
    yield _measure("5,000 and 50,000 small tensors", samples, *tensors)
    columns = (list(np.zeros((16, count), np.float32).T) for count in (300, 3000))
    yield _measure("300 and 3,000 columns of one matrix", samples, *columns)


def _measure(title: str, samples: int, few: list[Array], many: list[Array]) -> GroupRow:
    """The tensors hold zeros while they are timed, so that repeated sums do not overflow."""
    world = load_mpi().COMM_WORLD
    rivals: dict[str, Timed] = {
        "few": lambda: rc.grouped_allreduce(few, out=few),
        "many": lambda: rc.grouped_allreduce(many, out=many),
    }
    seconds, wrong = race(rivals, samples), 0
    for xs, call in zip((few, many), rivals.values()):
        for index, x in enumerate(xs):
            x.fill(index % 61 + world.rank)
        call()
        expected = np.arange(len(xs)) % 61 * world.size + sum(range(world.size))
        wrong += int(np.count_nonzero((expected != np.array(xs).T).any(axis=0)))
    times = seconds["few"] / len(few) * 1e9, seconds["many"] / len(many) * 1e9
    return GroupRow(title, *times, world.allreduce(wrong))
