"""For each collective: what the ranks must agree on in a tensor's shape, and how it is cut."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ringcoll._algorithms.choose import Collective
from ringcoll._algorithms.layout import Cut, Shape, along, balanced, flattened, resized, whole
from ringcoll._calls.options import Options

Sizes = tuple[int, ...] | str | None
# A length that may differ from rank to rank, or an axis that a collective does not have.
ANY = -1

# (shape, axis that is cut, the chunks' lengths, axis along which chunks are joined)
Spec = tuple[Shape, int, tuple[int, ...], int]
# What may differ between ranks: the length that is joined, or an all-to-all's own sizes.
Extent = Any
# The input's cut, the output's cut and the result's shape.
Cuts = tuple[Cut, Cut, Shape]


def _axis(axis: int | None, shape: Shape, what: str = "axis") -> int:
    assert axis is not None
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{what} {axis} is out of range for shape {shape}")
    return axis % len(shape)


def _lengths(length: int, axis: int, sizes: Sizes, ranks: int) -> tuple[int, ...]:
    if isinstance(sizes, tuple):
        if sum(sizes) != length:
            raise ValueError(f"sizes add up to {sum(sizes)}, but axis {axis} has length {length}")
        return sizes
    if sizes is None and length % ranks:
        raise ValueError(
            f"length {length} along axis {axis} does not divide among {ranks} ranks: "
            'pass sizes="balanced", or a list of lengths with one per rank'
        )
    return balanced(length, ranks)


def _as_it_is(shape: Shape, options: Options, sizes: Sizes) -> tuple[Spec, Extent]:
    return (shape, ANY, (), ANY), None


def _to_cut(shape: Shape, options: Options, sizes: Sizes) -> tuple[Spec, Extent]:
    axis = _axis(options.axis, shape)
    return (shape, axis, _lengths(shape[axis], axis, sizes, options.ranks), ANY), None


def _to_join(shape: Shape, options: Options, sizes: Sizes) -> tuple[Spec, Extent]:
    shape = shape or (1,)  # scalars gather into a vector
    axis = _axis(options.axis, shape)
    return (resized(shape, axis, ANY), ANY, (), axis), shape[axis]


def _to_exchange(shape: Shape, options: Options, sizes: Sizes) -> tuple[Spec, Extent]:
    axis = joined = _axis(options.axis, shape)
    lengths = _lengths(shape[axis], axis, sizes, options.ranks)
    if options.concat_axis is not None:
        joined = _axis(options.concat_axis, shape, "concat_axis")
    if joined == axis:
        return (resized(shape, axis, ANY), axis, (), axis), lengths
    return (resized(shape, joined, ANY), axis, lengths, joined), shape[joined]


def _reduced(spec: Spec, rank: int, ranks: int, extents: Sequence[Extent]) -> Cuts:
    cut = flattened(spec[0], ranks)
    return cut, cut, spec[0]


def _uncut(spec: Spec, rank: int, ranks: int, extents: Sequence[Extent]) -> Cuts:
    cut = whole(spec[0])
    return cut, cut, spec[0]


def _scattered(spec: Spec, rank: int, ranks: int, extents: Sequence[Extent]) -> Cuts:
    shape, axis, lengths, _ = spec
    result = resized(shape, axis, lengths[rank])
    return along(shape, axis, lengths), whole(result), result


def _gathered(spec: Spec, rank: int, ranks: int, extents: Sequence[Extent]) -> Cuts:
    shape, _, _, axis = spec
    rows, lengths, unit = cut = along(shape, axis, tuple(extents))
    return (1, (rows * lengths[rank] * unit,), 1), cut, resized(shape, axis, sum(lengths))


def _exchanged(spec: Spec, rank: int, ranks: int, extents: Sequence[Extent]) -> Cuts:
    shape, axis, lengths, joined = spec
    if joined == axis:
        lengths, arriving = extents[rank], tuple([sizes[rank] for sizes in extents])
        own = shape
    else:
        own, arriving = resized(shape, joined, extents[rank]), tuple(extents)
        shape = resized(shape, axis, lengths[rank])
    result = resized(shape, joined, sum(arriving))
    return along(own, axis, lengths), along(result, joined, arriving), result


class Rules(NamedTuple):
    describe: Callable[[Shape, Options, Sizes], tuple[Spec, Extent]]
    cut: Callable[[Spec, int, int, Sequence[Extent]], Cuts]
    lengths_vary: bool = False
    only_root_reads: bool = False
    only_root_keeps: bool = False


RULES = {
    Collective.ALLREDUCE: Rules(_as_it_is, _reduced),
    Collective.REDUCE: Rules(_as_it_is, _reduced, only_root_keeps=True),
    Collective.REDUCE_SCATTER: Rules(_to_cut, _scattered),
    Collective.SCAN: Rules(_as_it_is, _uncut),
    Collective.EXCLUSIVE_SCAN: Rules(_as_it_is, _uncut),
    Collective.BROADCAST: Rules(_as_it_is, _uncut, only_root_reads=True),
    Collective.SCATTER: Rules(_to_cut, _scattered, only_root_reads=True),
    Collective.ALL_GATHER: Rules(_to_join, _gathered, lengths_vary=True),
    Collective.GATHER: Rules(_to_join, _gathered, lengths_vary=True, only_root_keeps=True),
    Collective.ALL_TO_ALL: Rules(_to_exchange, _exchanged, lengths_vary=True),
}
