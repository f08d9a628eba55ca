"""Each collective's rules for a tensor's shape. csrc/describe.c and csrc/bind.c have the twin."""

from math import prod
from typing import NamedTuple

from ringcoll._algorithms.choose import Collective
from ringcoll._algorithms.layout import Cut, Shape, along, balanced, flattened, resized, whole
from ringcoll._calls.options import Options

# A length that may differ from rank to rank, or an axis that a collective does not have.
ANY = -1

Lengths = tuple[int, ...]  # one for each rank

_REMEDY = 'pass sizes="balanced", or a list of lengths with one per rank'


class Rules(NamedTuple):
    cuts: bool = False  # the input along an axis, with a chunk for each rank
    joins: bool = False  # a chunk from each rank along an axis, where their lengths may differ
    flattens: bool = False  # input and output alike, and cuts that
    only_root_reads: bool = False
    only_root_keeps: bool = False


RULES = {
    Collective.ALLREDUCE: Rules(flattens=True),
    Collective.REDUCE: Rules(flattens=True, only_root_keeps=True),
    Collective.REDUCE_SCATTER: Rules(cuts=True),
    Collective.SCAN: Rules(),
    Collective.EXCLUSIVE_SCAN: Rules(),
    Collective.BROADCAST: Rules(only_root_reads=True),
    Collective.SCATTER: Rules(cuts=True, only_root_reads=True),
    Collective.ALL_GATHER: Rules(joins=True),
    Collective.GATHER: Rules(joins=True, only_root_keeps=True),
    Collective.ALL_TO_ALL: Rules(cuts=True, joins=True),
}


class Split(NamedTuple):
    """An input's shape, the axis that is cut into these lengths, and the axis that is joined."""

    shape: Shape
    cut: int = ANY
    lengths: Lengths = ()
    joined: int = ANY

    def agreed(self) -> "Split":
        """What must be the same on every rank."""
        shape, cut, lengths, joined = self
        if joined == ANY:
            return self
        return Split(resized(shape, joined, ANY), cut, () if cut == joined else lengths, joined)

    def own_lengths(self) -> Lengths:
        """What may differ between ranks."""
        return self.lengths if self.cut == self.joined else (self.shape[self.joined],)

    def result_shape(self, rank: int, arriving: Lengths) -> Shape:
        shape, cut, lengths, joined = self
        shape = shape if cut == ANY else resized(shape, cut, lengths[rank])
        return shape if joined == ANY else resized(shape, joined, sum(arriving))

    def cuts(self, rules: Rules, ranks: int, result: Shape, arriving: Lengths) -> tuple[Cut, Cut]:
        """Of the input and of the output."""
        if rules.flattens:
            return (cut := flattened(result, ranks)), cut
        return (
            along(self.shape, self.cut, self.lengths) if rules.cuts else whole(self.shape),
            along(result, self.joined, arriving) if rules.joins else whole(result),
        )

    def longest_exchanged(self, everyones: Lengths) -> int:
        """The most elements in any rank's chunk of an all-to-all, from all their `own_lengths`."""
        shape, cut, lengths, joined = self.agreed()
        rest = prod(length for at, length in enumerate(shape) if at not in (cut, joined))
        return rest * max(everyones) * max(lengths, default=1)


def split_of(shape: Shape, rules: Rules, options: Options, ranks: int) -> Split:
    if not (rules.cuts or rules.joins):
        return Split(shape)
    if not rules.cuts:
        shape = shape or (1,)  # scalars gather into a vector
        return Split(shape, joined=axis_in(options.axis, shape))
    cut = axis_in(options.axis, shape)
    lengths = lengths_of(shape[cut], cut, options.sizes, ranks)
    if options.concat_axis is not None:
        return Split(shape, cut, lengths, axis_in(options.concat_axis, shape, "concat_axis"))
    return Split(shape, cut, lengths, cut if rules.joins else ANY)


def axis_in(axis: int, shape: Shape, what: str = "axis") -> int:
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{what} {axis} is out of range for shape {shape}")
    return axis % len(shape)


def lengths_of(
    length: int, axis: int, sizes: Lengths | str | None, ranks: int, remedy: str = _REMEDY
) -> Lengths:
    if isinstance(sizes, tuple):
        if sum(sizes) != length:
            raise ValueError(f"sizes add up to {sum(sizes)}, but axis {axis} has length {length}")
        return sizes
    if sizes is None and length % ranks:
        raise ValueError(
            f"length {length} along axis {axis} does not divide among {ranks} ranks: {remedy}"
        )
    return balanced(length, ranks)
