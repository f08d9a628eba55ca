"""A call's arguments, checked as far as one rank can check them alone."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ringcoll._arrays.containers import Structure, flatten
from ringcoll._arrays.elements import unpack_element
from ringcoll._arrays.meaning import Meaning
from ringcoll._arrays.operands import PYTHON_VALUE, Kind, Operand, read_input, read_output, stand_in
from ringcoll._calls.options import Function, read_options, read_sizes
from ringcoll._calls.python_values import (
    IntegerRule,
    Offer,
    Other,
    Own,
    Substitute,
    integer_rule,
    is_python_value,
    read_python_value,
)
from ringcoll._calls.shapes import ANY, RULES, Extent, Sizes, Spec
from ringcoll._extension import hash_text
from ringcoll._kernels.kernel import Kernel


class Call:
    """Making one raises TypeError or ValueError for whatever is wrong with the arguments."""

    sizes: Sizes = None
    structure: Structure | None = None
    outputs: list[Operand] | None = None
    # Whether equal facts about another call's memory and options would make it the same call.
    is_repeatable = True
    # Whether its arrays are sure to give the results that its Python values would.
    is_exact = True
    integers = IntegerRule(0, None)  # until it is found to have Python values
    # Ranks that pass None get the root's kind of value. It is this rank's until the root has said.
    _roots_kind = 0

    def __init__(
        self,
        function: Function,
        x: Any,
        out: Any,
        name: Any,
        given: dict[str, Any],
        rank: int,
        ranks: int,
        substitutes: Mapping[int, Substitute],
    ) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        sizes = given.pop("sizes", None)
        self.options = options = read_options(function, ranks, given)
        self.rules = rules = RULES[options.collective]
        self.function, self.name, self.substitutes = function, name, substitutes
        self.is_repeatable = options.is_constant
        if sizes is not None:
            self.sizes = read_sizes(sizes, ranks)
            self.is_repeatable &= type(sizes) in (str, list, tuple)
        self.is_root = rank == options.root
        self.has_result = self.is_root or not rules.only_root_keeps
        self.out = out = out if self.has_result else None

        self.inputs: list[Operand] = []
        self.kernels: list[Kernel] = []
        self.specs: list[Spec] = []
        self.extents: list[Extent] = []
        self._digests = [options.digest]
        # Off the root, a rank may leave it to the root to describe the input.
        self.lacks_input = x is None and rules.only_root_reads and not self.is_root
        self.lacks_input &= not substitutes
        if function.grouped:
            self._read_group(x, out)
            return
        if not self.lacks_input:
            self._add(self._read(0, x))
            if rules.only_root_reads:
                self._roots_kind = self.inputs[0].kind._value_
        if out is not None:
            self.outputs = [read_output(out)]
            if not self.lacks_input:
                _check_match(self.inputs[0], self.outputs[0])

    def digest(self) -> int:
        """Of all that the ranks must agree on, but the name. Tuples of integers hash alike in
        every process."""
        return hash((self._roots_kind, *self._digests, *self.specs))

    def described(self) -> tuple[Any, ...]:
        """The root's input, for `adopt` on the other ranks."""
        (operand,), ((shape, _, lengths, _),) = self.inputs, self.specs
        meaning = operand.meaning and tuple(operand.meaning)
        return shape, operand.element.packed(), operand.kind._value_, meaning, lengths

    def adopt(self, description: tuple[Any, ...]) -> None:
        shape, element, kind, meaning, lengths = description
        self._roots_kind = kind
        if not self.lacks_input:
            return
        self.sizes = self.sizes or lengths
        self._add(
            stand_in(shape, unpack_element(element), Kind(kind), meaning and Meaning(*meaning))
        )
        if self.outputs:
            _check_match(self.inputs[0], self.outputs[0])

    def offers(self) -> tuple[Offer, ...]:
        """For `reconcile` on every rank."""
        if self.lacks_input:
            return (Other.of(self.outputs[0]) if self.outputs else None,)
        return tuple(
            Own(x.value) if x.kind is PYTHON_VALUE and self.out is None else Other.of(x)
            for x in self.inputs
        )

    def _read(self, index: int, value: Any) -> Operand:
        if index in self.substitutes:
            return read_input(self.substitutes[index].value)
        if (
            type(value) is np.ndarray
            or self.out is not None
            or not is_python_value(value, self.options.op)
        ):
            return read_input(value)
        self.integers = integer_rule(self.options.op, self.options.ranks)
        operand, is_exact = read_python_value(value, self.integers)
        self.is_exact &= is_exact
        return operand

    def _add(self, operand: Operand) -> None:
        options, element = self.options, operand.element
        spec, extent = self.rules.describe(operand.array.shape, options, self.sizes)
        self.kernels.append(options.kernels.get(element) or options.add_kernel(element))
        self.inputs.append(operand)
        self.specs.append(spec)
        self.extents.append(extent)
        self.is_repeatable &= operand.is_direct
        if operand.meaning and spec[3] != ANY:
            operand.meaning = operand.meaning.without_labels(spec[3])
        meaning = hash_text(str(operand.meaning)) if operand.meaning else 0
        self._digests.append(element.digest ^ meaning)

    def _read_group(self, xs: Any, out: Any) -> None:
        self.lacks_input = False
        values, structure = flatten(xs, "xs", like=None if out is xs else out)
        self.structure, outs = structure, values
        self._digests.append(structure.digest())
        if out is not None:
            self.outputs = []
            if out is not xs:
                outs, other = flatten(out, "out")
                _check_structure(structure, len(values), other, len(outs))
                self.is_repeatable &= other.order == structure.order
        for index, value in enumerate(values):
            try:
                self._add(self._read(index, value))
                if self.outputs is not None:
                    self.outputs.append(read_output(outs[index]))
                    _check_match(self.inputs[-1], self.outputs[-1])
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"tensor {structure.name(index)}: {error}") from None


def _check_structure(xs: Structure, count: int, out: Structure, out_count: int) -> None:
    if xs.is_dict != out.is_dict:
        wanted, given = ("a dict", "a sequence") if xs.is_dict else ("a list or tuple", "a dict")
        raise TypeError(f"out must be {wanted}, as xs is, not {given}")
    if xs.paths != out.paths:
        names = set(map(xs.name, range(count))) ^ set(map(out.name, range(out_count)))
        raise ValueError(f"out and xs differ in these keys: {', '.join(sorted(names))}")
    if count != out_count:
        raise ValueError(f"out has {out_count} tensors, but xs has {count}")


def _check_match(source: Operand, output: Operand) -> None:
    if output.element.digest != source.element.digest:
        names = output.element.name, source.element.name
        raise TypeError("out has dtype {}, but the input has {}".format(*names))
    if output.meaning and source.meaning and output.meaning.unit != source.meaning.unit:
        units = output.meaning.unit, source.meaning.unit
        raise ValueError("out has unit {}, but the input has {}".format(*units))
