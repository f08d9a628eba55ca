"""Checks one rank's arguments, and describes the call for the other ranks."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ringcoll._arrays.meaning import Meaning
from ringcoll._collectives.tensors import Operand, read_input, read_output
from ringcoll._elements import Element
from ringcoll._ops import Op, check_op, resolve_op


class Arguments(NamedTuple):
    """A call as the user made it. What a collective does not take is None."""

    x: Any
    out: Any
    collective: str
    op: Any
    axis: Any
    sizes: Any
    root: Any
    wide: Any
    name: Any
    keys: tuple[str, ...] | None  # the reprs of a dict's keys, once it has become a list


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    axis: int | None = None
    sizes: tuple[int, ...] | None = None  # None for the balanced cut
    meaning: Meaning | None = None


class Description(NamedTuple):
    """Everything on which the ranks must agree, apart from the call's name."""

    collective: str
    tensors: tuple[TensorSpec, ...]
    op: str | None = None
    root: int | None = None
    wide: bool | None = None
    keys: tuple[str, ...] | None = None

    @property
    def kind(self) -> str:
        return self.collective.removeprefix("grouped_")


class Call(NamedTuple):
    description: Description
    name: str | None
    op: Op | None
    inputs: list[Operand]
    outputs: list[Operand] | None

    @property
    def elements(self) -> list[Element]:
        return [operand.element for operand in self.inputs]


def is_grouped(collective: str) -> bool:
    return collective.startswith("grouped_") or collective == "barrier"


def check(arguments: Arguments, ranks: int) -> Call:
    """Raise TypeError or ValueError for whatever this rank can tell is wrong by itself."""
    x, out, collective, op, axis, sizes, root, wide, name, keys = arguments
    kind = collective.removeprefix("grouped_")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    if kind in ("allreduce", "reduce_scatter"):
        op = resolve_op(op)
        if not isinstance(wide, bool | np.bool_):
            raise TypeError(f"wide must be True or False, not {wide!r}")
        wide = bool(wide)
    if kind == "broadcast":
        root = _integer(root, "root")
        if not 0 <= root < ranks:
            raise ValueError(f"root {root} is not one of the {ranks} ranks")
    if kind in ("reduce_scatter", "all_gather", "all_to_all"):
        axis = _integer(axis, "axis")
    sizes = _read_sizes(sizes, ranks)

    grouped = is_grouped(collective)
    xs, outs = _members(x, out) if grouped else ([x], None if out is None else [out])
    inputs, outputs, specs = [], [], []
    for index, value in enumerate(xs):
        try:
            inputs.append(operand := read_input(value))
            spec = _describe(operand, axis, sizes, ranks, cuts=kind != "all_gather")
            if (meaning := operand.meaning) and kind in ("all_gather", "all_to_all"):
                meaning = meaning.without_labels(spec.axis or 0)
            specs.append(spec._replace(meaning=meaning))
            if outs is not None:
                outputs.append(_read_matching_output(outs[index], operand))
        except (TypeError, ValueError) as error:
            if not grouped:
                raise
            kind_of_error = TypeError if isinstance(error, TypeError) else ValueError
            raise kind_of_error(f"tensor {keys[index] if keys else index}: {error}") from None
    if op:
        for element in dict.fromkeys(operand.element for operand in inputs):
            check_op(op, element)
    description = Description(collective, tuple(specs), op and op.name, root, wide, keys)
    return Call(description, name and str(name), op, inputs, None if outs is None else outputs)


def _members(xs: object, outs: object) -> tuple[list[Any], list[Any] | None]:
    if not isinstance(xs, list | tuple):
        raise TypeError(f"xs must be a list, tuple or dict of tensors, not {type(xs).__name__}")
    if outs is None:
        return list(xs), None
    if not isinstance(outs, list | tuple):
        raise TypeError(f"out must be a list or tuple, as xs is, not {type(outs).__name__}")
    if len(outs) != len(xs):
        raise ValueError(f"out has {len(outs)} tensors, but xs has {len(xs)}")
    return list(xs), list(outs)


def _read_matching_output(value: object, source: Operand) -> Operand:
    output, element = read_output(value), source.element
    if output.meaning and source.meaning and output.meaning.unit != source.meaning.unit:
        units = output.meaning.unit, source.meaning.unit
        raise ValueError("out has unit {}, but the input has {}".format(*units))
    if output.element != element:
        raise TypeError(f"out has dtype {output.element.name}, but the input has {element.name}")
    return output


def _integer(value: Any, what: str) -> int:
    try:
        return int(operator.index(value))
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None


def _read_sizes(sizes: object, ranks: int) -> tuple[int, ...] | str | None:
    if sizes is None or (isinstance(sizes, str) and sizes == "balanced"):
        return sizes
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        error = ValueError if isinstance(sizes, str) else TypeError
        raise error(f'sizes must be "balanced" or a list of lengths, not {sizes!r}')
    lengths = tuple(_integer(length, "each of sizes") for length in sizes)
    if len(lengths) != ranks or min(lengths) < 0:
        raise ValueError(
            f"sizes must give a length of 0 or more to each of {ranks} ranks, not {list(lengths)}"
        )
    return lengths


def _describe(
    operand: Operand, axis: int | None, sizes: tuple[int, ...] | str | None, ranks: int, cuts: bool
) -> TensorSpec:
    shape, dtype = operand.array.shape, operand.element.name
    if axis is None:
        return TensorSpec(shape, dtype)
    if not cuts:
        shape = shape or (1,)  # scalars gather into a vector
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis {axis} is out of range for shape {operand.array.shape}")
    axis %= len(shape)
    length = shape[axis]
    if cuts and sizes is None and length % ranks:
        raise ValueError(
            f"length {length} along axis {axis} does not divide among {ranks} ranks: "
            'pass sizes="balanced", or a list of lengths with one per rank'
        )
    if not isinstance(sizes, tuple):
        return TensorSpec(shape, dtype, axis)
    if sum(sizes) != length:
        raise ValueError(f"sizes add up to {sum(sizes)}, but axis {axis} has length {length}")
    is_balanced = all(
        size == length // ranks + (rank < length % ranks) for rank, size in enumerate(sizes)
    )
    return TensorSpec(shape, dtype, axis, None if is_balanced else sizes)
