"""The contiguous memory that a call's kernels read and write, and the result that it gives back."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._algorithms.layout import Shape
from ringcoll._arrays import staging, torch_tensors
from ringcoll._arrays.containers import Structure
from ringcoll._arrays.elements import Array, has_gaps
from ringcoll._arrays.operands import NUMPY_SCALAR, PYTHON_VALUE, TENSOR, Kind, Operand, read_output
from ringcoll._calls.aliasing import needs_copies
from ringcoll._calls.call import Call
from ringcoll._kernels.work import Plan, Tensor

# These read each element before they write it, so a copy of the input can take the result too.
_IN_PLACE = (Collective.ALLREDUCE, Collective.REDUCE, Collective.BROADCAST, Collective.SCAN)

_Unwrap = Callable[[Array], Any]
_UNWRAP: dict[Kind, _Unwrap] = {PYTHON_VALUE: np.ndarray.item, NUMPY_SCALAR: itemgetter(())}


class Recipe(NamedTuple):
    """How to repeat a call on other arrays with the same facts. csrc/cache.c reads these fields."""

    plan: Plan
    order: list[int] | None  # as in Structure
    # Unless `out` takes the results. Each is None, a shape and a dtype, or a function of the input.
    new_outputs: list[Any] | None
    # The result, from `out`, the new output, or a group's list of those. None leaves it as it is.
    deliver: Callable[[Any], Any] | None
    # As in IntegerRule. A call with a larger Python int is no repeat.
    most_integer: int
    integer_dtype: np.dtype[Any] | None


class Buffers:
    """Views of the caller's memory where it is plain, and copies where it is not."""

    _new_outputs: list[Any] | None = None
    _deliver: Callable[[Any], Any] | None = None

    def __init__(self, call: Call, tensors: list[Tensor], shapes: list[Shape], rank: int) -> None:
        self._call, self._rank = call, rank
        self._is_repeatable = call.is_repeatable
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self._staged: list[tuple[Array, Array]] = []
        self._on_device: list[Operand] = []
        if call.outputs is None:
            self._make_outputs(shapes)
        else:
            self._use_outputs(call.outputs, tensors, shapes)
        if call.options.return_sizes:
            self._deliver = partial(_with_sizes, self._deliver, tensors[0][2][1])

    def result(self) -> Any:
        for target, written in self._staged:
            target[...] = written
        for output in self._on_device:
            staging.write(output.value, output.host)
        outputs, deliver = self._call.outputs, self._deliver
        if outputs is None:
            value = self._values if self._call.structure else self._values[0]
            return deliver(value) if deliver else value
        if tensors := [output.value for output in outputs if output.kind is TENSOR]:
            torch_tensors.mark_written(tensors)
        return deliver(self._call.out) if deliver else self._call.out

    def recipe(self, plan: Plan) -> Recipe | None:
        if not self._is_repeatable:
            return None
        structure = self._call.structure
        fields = plan, structure.order if structure else None, self._new_outputs, self._deliver
        return tuple.__new__(Recipe, fields + self._call.integers)  # Recipe(...) is slower

    def _make_outputs(self, shapes: list[Shape]) -> None:
        call = self._call
        self._values: list[Any] = []
        hows: list[Any] = []
        self._new_outputs = hows
        scalars: list[tuple[int, _Unwrap]] = []
        for source, shape in zip(call.inputs, shapes):
            array = source.array
            self.inputs.append(_as_plain(source))
            how: Any = None
            value = written = None
            if not call.has_result:
                pass
            elif source.host is not None:
                value = source.value.new_empty(shape)
                self._on_device.append(output := read_output(value))
                written = output.array
            elif source.kind is TENSOR:
                how = torch_tensors.maker(source.value, shape, source.element)
                value = how(source.value)
                written = torch_tensors.view(value)[0]
            else:
                how = shape, array.dtype
                value = written = np.empty(shape, array.dtype)
                if not array.dtype.isnative:
                    written = self._stage(value, _plain_like(value))
                if (substitute := call.substitutes.get(len(hows))) and substitute.result:
                    scalars.append((len(hows), partial(_instead, substitute.result.value)))
                elif not shape and source.kind in _UNWRAP:
                    scalars.append((len(hows), _UNWRAP[source.kind]))
            hows.append(how)
            self._values.append(value)
            self.outputs.append(written)
        if not call.has_result:
            self._deliver = _nothing
        elif call.structure and not scalars:
            self._deliver = call.structure.rebuild
        elif call.structure:
            self._deliver = partial(_in_structure, call.structure, scalars)
        elif scalars:
            self._deliver = scalars[0][1]

    def _use_outputs(
        self, outputs: list[Operand], tensors: list[Tensor], shapes: list[Shape]
    ) -> None:
        call = self._call
        for index, output in enumerate(outputs):
            if output.array.shape != shapes[index]:
                which = f"out[{call.structure.name(index)}]" if call.structure else "out"
                raise ValueError(
                    f"{which} has shape {output.array.shape}, but the result has {shapes[index]}"
                )
        copied, repeats = needs_copies(call, outputs, tensors, self._rank)
        for index, (source, output) in enumerate(zip(call.inputs, outputs)):
            read, written = source.array, output.array
            if index in copied or source.value is None or not _is_plain(read):
                read = _as_plain(source, always_copy=True)
                self._is_repeatable &= read is None
            # Another rank may pass two different tensors where this one repeats, so a repeat
            # still takes part: from a copy, whose result is dropped.
            if index in repeats or not _is_plain(written) or has_gaps(written.dtype):
                reuses = read is not source.array and read is not None
                in_place = reuses and call.options.collective in _IN_PLACE
                written = read if in_place else _plain_like(output.array)
                if index not in repeats:
                    self._stage(output.array, written)
            if output.host is not None:
                self._on_device.append(output)
            self._is_repeatable &= output.is_direct
            self.inputs.append(read)
            self.outputs.append(written)

    def _stage(self, target: Array, written: Array) -> Array:
        self._staged.append((target, written))
        self._is_repeatable = False
        return written


def _is_plain(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def _plain_like(array: Array) -> Array:
    return np.empty(
        array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    )


def _as_plain(source: Operand, always_copy: bool = False) -> Any:
    if source.value is None:
        return None
    if _is_plain(source.array) and not always_copy:
        return source.array
    copy = _plain_like(source.array)
    copy[...] = source.array
    return copy


def _nothing(_: object) -> None:
    return None


def _instead(result: Any, _: Array) -> Any:
    return result


def _in_structure(
    structure: Structure, scalars: list[tuple[int, _Unwrap]], values: list[Any]
) -> Any:
    for index, unwrap in scalars:
        values[index] = unwrap(values[index])
    return structure.rebuild(values)


def _with_sizes(deliver: _Unwrap | None, sizes: tuple[int, ...], value: Any) -> Any:
    return deliver(value) if deliver else value, list(sizes)
