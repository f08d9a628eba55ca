"""Comparing Python values across the ranks that have not joined."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import TypeVar

from ringcoll._front import name_ranks
from ringcoll.horovod.common.exceptions import HorovodInternalError
from ringcoll.horovod.common.process_sets import ProcessSet, global_process_set
from ringcoll.horovod.torch._calls import Operation
from ringcoll.horovod.torch._requests import COMPARE, Note, Request

_Value = TypeVar("_Value")


def gather(
    name: str,
    make: Callable[[], _Value],
    process_set: ProcessSet = global_process_set,
    withdraw: Iterable[str] = (),
) -> dict[int, _Value]:
    """What `make` returns on each rank, in rank order. If it raises on one, this raises on all.

    Afterwards each pending call named in `withdraw` has run or, if some rank had not made it, fails
    with CancelledError.
    """

    def build(*_: object) -> Request:
        return Request(COMPARE, [], argument=Note(pickle.dumps(make()), tuple(withdraw)))

    notes = Operation(COMPARE, name, process_set, build).run(())
    return {rank: pickle.loads(note) for rank, note in notes.items()}


def require_same(
    facts: Mapping[int, Mapping[str, str]], advice: str, missing: str = "missing"
) -> None:
    """Raise for the first subject of which the ranks say different things."""
    for subject in dict.fromkeys(chain(*facts.values())):
        ranks_by_value = defaultdict(list)
        for rank, own in facts.items():
            ranks_by_value[own.get(subject, missing)].append(rank)
        if len(ranks_by_value) > 1:
            groups = sorted(ranks_by_value.items(), key=lambda group: -len(group[1]))
            values = ", but ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in groups[:3])
            blamed = [rank for _, ranks in groups[1:] for rank in ranks]
            raise HorovodInternalError(f"{subject} is {values}: {advice}", blamed)


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()
