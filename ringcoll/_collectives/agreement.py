"""Digests of calls, and the verdict when the ranks' calls differ."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from ringcoll._collectives.arguments import Description, TensorSpec
from ringcoll._errors import MismatchError, PeerError, RingError, name_ranks, summarize
from ringcoll._link import DIGEST_BYTES

_MOST_GROUPS_NAMED = 5
_Value = TypeVar("_Value", bound=Hashable)


class Claim(NamedTuple):
    """The call that a rank made."""

    description: Description
    name: str | None


class Refusal(NamedTuple):
    """Why a rank cannot take part."""

    reason: str

    @classmethod
    def because(cls, error: Exception, doing: str) -> "Refusal":
        return cls(f"in {doing} with {summarize(error)}")


def digest(value: object) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=DIGEST_BYTES).digest()


def without_lengths(description: Description) -> Description:
    """The description, less what may differ from rank to rank."""
    if description.kind not in ("all_gather", "all_to_all"):
        return description
    tensors = tuple(
        TensorSpec(
            tuple(-1 if at == axis else n for at, n in enumerate(shape)), dtype, axis, None, meaning
        )
        for shape, dtype, axis, _, meaning in description.tensors
    )
    return description._replace(tensors=tensors)


def blame_refusals(answers: Sequence[object]) -> PeerError | None:
    reasons = _ranks_by_value(answers)
    refusals = [(answer, ranks) for answer, ranks in reasons if isinstance(answer, Refusal)]
    if not refusals:
        return None
    lines = [f"{name_ranks(ranks)} failed {refusal.reason}" for refusal, ranks in refusals]
    blamed = [rank for _, ranks in refusals for rank in ranks]
    return PeerError("; ".join(lines[:_MOST_GROUPS_NAMED]), blamed)


def judge(answers: Sequence[Any]) -> RingError | None:
    """The error that the ranks' claims and refusals amount to, the same on every rank."""
    if error := blame_refusals(answers):
        return error
    claims = [Claim(without_lengths(description), name) for description, name in answers]
    return blame_minority([tuple(_facts(claim)) for claim in claims], "the ranks disagree")


def blame_minority(facts: Sequence[tuple[str, ...]], opening: str) -> MismatchError | None:
    """Name the first fact in which each smaller group of ranks differs from the largest."""
    (usual, majority), *minorities = _ranks_by_value(facts)
    if not minorities:
        return None
    lines = []
    for theirs, ranks in minorities[:_MOST_GROUPS_NAMED]:
        odd, common = next(pair for pair in zip(theirs, usual) if pair[0] != pair[1])
        lines.append(f"{name_ranks(ranks)} {odd}, but {name_ranks(majority)} {common}")
    blamed = [rank for _, ranks in minorities for rank in ranks]
    return MismatchError(f"{opening}: {'; '.join(lines)}", blamed)


def _ranks_by_value(values: Sequence[_Value]) -> list[tuple[_Value, list[int]]]:
    """Largest group first; of equal groups, the one with the lowest rank."""
    groups = defaultdict(list)
    for rank, value in enumerate(values):
        groups[value].append(rank)
    return sorted(groups.items(), key=lambda group: -len(group[1]))


def _facts(claim: Claim) -> Iterator[str]:
    description, name = claim
    collective, tensors, op, root, wide, keys = description
    called = collective if name is None else f"{collective} {name!r}"
    yield f"called {collective}"
    yield f"passed name={name!r} to {collective}"
    for field, value in (("op", op), ("root", root), ("wide", wide)):
        yield f"passed {field}={value} to {called}"
    yield f"passed {'a list' if keys is None else 'a dict'} to {called}"
    yield f"passed a group of {len(tensors)} to {called}"
    for key in keys or ():
        yield f"passed the key {key} to {called}"
    for index, (shape, dtype, axis, sizes, meaning) in enumerate(tensors):
        where = f"to {called}"
        if collective != description.kind:
            where = f"for tensor {keys[index] if keys else index} {where}"
        yield f"passed axis={axis} {where}"
        yield f"passed shape {str(shape).replace('-1', 'any')} {where}"
        yield f"passed dtype {dtype} {where}"
        yield f"passed sizes={list(sizes) if sizes else 'balanced'} {where}"
        unit, labels = meaning or (None, ())
        yield f"passed {f'unit {unit}' if unit else 'no unit'} {where}"
        for at, text in zip_longest(range(len(shape)), labels):
            yield f"passed {f'labels {text}' if text else 'no labels'} on axis {at} {where}"
