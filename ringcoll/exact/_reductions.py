"""Each rank fills accumulators, the ring adds them as integers, and each rank rounds the result."""

import math
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from ringcoll._front import (
    PYTHON_VALUE,
    TENSOR,
    TYPE_CODES,
    Array,
    Collective,
    Core,
    Function,
    Operand,
    RequiresGrad,
    Sum,
    axis_in,
    in_default_float_mode,
    integer,
    native,
    read_input,
)
from ringcoll.exact import _accumulators
from ringcoll.exact._accumulators import ROWS

_DTYPES = "float16", "bfloat16", "float32", "float64", "complex64", "complex128"
# At once. These bound the memory for copies of an odd layout, and for accumulators.
_MOST_TERMS, _MOST_COLUMNS = 1 << 18, 4000
# A complex product's real ones: the parts of the result, of x and of y, and the sign.
_PRODUCTS = {
    "dot": ((0, 0, 0, 1), (0, 1, 1, -1), (1, 0, 1, 1), (1, 1, 0, 1)),
    "vdot": ((0, 0, 0, 1), (0, 1, 1, 1), (1, 0, 1, 1), (1, 1, 0, -1)),
    "norm": ((0, 0, 0, 1), (0, 1, 1, 1)),
}


def reduce_all(core: Core, kind: str, name: Any, *values: Any) -> Any:
    """`kind` is the public function's name, and `values` are its one or two arrays."""
    x, *others = operands = list(map(_read, values))
    y = _partner(kind, x, *others) if others else x if kind == "norm" else None
    for each in operands:
        if each.meaning and each.meaning.unit:
            name = _with_facts(name, f"in {each.meaning.unit}")
    loops, type, a, b = _loops(core), TYPE_CODES[x.element.name], _bits(x), _bits(y or x)
    if a.flags.f_contiguous and b.flags.f_contiguous:
        a, b = a.T, b.T
    parts = 2 if a.dtype.kind == "c" else 1
    sums = np.zeros((parts, ROWS + 1, 1), np.int64)  # the last row counts the terms
    sums[0, ROWS, 0] = a.size
    for index in _blocks(a.shape, _MOST_TERMS):
        xs = _parts(a[index].reshape(-1), x)
        if y is None:
            for part in range(parts):
                loops.exact_add(sums[part], xs[part], None, type, 1)
            continue
        ys = xs if y is x else _parts(b[index].reshape(-1), y)
        for part, of_x, of_y, sign in _PRODUCTS[kind][: parts * parts]:
            loops.exact_add(sums[part], xs[of_x], ys[of_y], type, sign)
    _add_up(core, kind, x, sums, name)
    result, divisor = np.empty(1, x.element.storage), sums[0, ROWS, 0] if kind == "mean" else 1
    for part, out in enumerate(_parts(result, x)):
        loops.exact_round(sums[part], 0, ROWS, out, type, int(divisor))
    if kind == "norm":
        result = _accumulators.square_root(result.real, type)
    return _like(x, result.reshape(()))


def reduce_columns(core: Core, kind: str, name: Any, value: Any, axis: Any) -> Any:
    x = _read(value)
    axis = axis_in(integer(axis, "axis"), x.array.shape)
    table = np.moveaxis(_bits(x), axis, 0)
    result = np.empty(table.shape[1:], x.element.storage)
    name = _with_facts(name, f"along axis {axis} to shape {result.shape}")
    if meaning := x.meaning and x.meaning.without_labels(axis):
        labels = (f"labelled {each} on axis {at}" for at, each in enumerate(meaning.labels) if each)
        name = _with_facts(name, meaning.unit and f"in {meaning.unit}", *labels)
    loops, type, parts = _loops(core), TYPE_CODES[x.element.name], 1 + (table.dtype.kind == "c")
    scratch = np.zeros((ROWS, parts, min(result.size, _MOST_COLUMNS)), np.int64)
    for index in _blocks(result.shape, _MOST_COLUMNS):
        block, outs = table[:, *index], _parts(result[index].reshape(-1), x)
        columns = len(outs[0])
        sums, at_once = scratch[..., :columns], _MOST_TERMS // max(columns, 1)
        # Most rows are zero on all ranks. So the ranks first learn which are not, and the count.
        used = np.zeros(ROWS + 1, np.int64)
        used[ROWS] = len(block)
        for start in range(0, len(block) if columns else 0, at_once):
            for part, terms in enumerate(_parts(block[start:][:at_once].reshape(-1, columns), x)):
                used[slice(*loops.exact_add(sums[:, part], terms, None, type, 1))] = 1
        _add_up(core, kind, x, used, name)
        rows = np.flatnonzero(used[:ROWS]).tolist() or [0]
        low, high = rows[0], rows[-1] + 1
        _add_up(core, kind, x, sums[low:high], name)
        for part, out in enumerate(outs):
            divisor = int(used[ROWS]) if kind == "mean" else 1
            loops.exact_round(sums[:, part], low, high, out, type, divisor)
        sums[low:high] = 0
    return _like(x, result)


def _add_up(core: Core, kind: str, x: Operand, words: Array, name: Any) -> None:
    core.call(_function(kind, x.element.name), words, words, name, op=Sum, wide=True)


@cache
def _function(kind: str, dtype: str) -> Function:
    """An allreduce, whose name makes the ranks agree on what it is for."""
    return Function(f"exact.{kind} of {dtype}", Collective.ALLREDUCE)


def _with_facts(name: Any, *facts: str | None) -> Any:
    """For the ranks to agree on as well. The core refuses a name that is no string."""
    if not isinstance(name, str | None):
        return name
    return ", ".join(filter(None, (name, *facts)))


def _loops(core: Core) -> Any:
    return native if native and core.settings.kernels == "auto" else _accumulators


def _read(value: Any) -> Operand:
    try:
        is_listed = isinstance(value, list | tuple)  # whose members NumPy may have to widen
        x = in_default_float_mode(read_input, value) if is_listed else read_input(value)
    except RequiresGrad:
        advice = "pass tensor.detach(), or call under torch.no_grad()"
        raise TypeError(f"the tensor requires grad, and an exact sum has none: {advice}") from None
    if x.element.name not in _DTYPES:
        raise TypeError(f"an exact sum takes {', '.join(_DTYPES)}, but not {x.element.name}")
    return x


def _partner(kind: str, x: Operand, y: Operand) -> Operand:
    if x.element.name != y.element.name:
        raise TypeError(f"x has dtype {x.element.name}, but y has {y.element.name}")
    if x.array.shape != y.array.shape:
        raise ValueError(f"x has shape {x.array.shape}, but y has {y.array.shape}")
    if kind == "dot" and x.array.ndim > 1:
        raise ValueError(f"dot takes vectors, not shape {x.array.shape}: vdot takes any shape")
    if (x.meaning or y.meaning) and len({_labels(x), _labels(y)} - {None}) > 1:
        raise ValueError("x and y have different labels: align them first")
    return y


def _labels(x: Operand) -> tuple[str | None, ...] | None:
    """None for a value that cannot have any. pandas and xarray pair even a default index."""
    can_have = hasattr(type(x.value), "axes") or hasattr(type(x.value), "dims")
    return (x.meaning and x.meaning.labels) or (() if can_have else None)


def _bits(x: Operand) -> Array:
    return x.array.view(x.element.storage) if x.element.name == "bfloat16" else x.array


def _blocks(shape: tuple[int, ...], most: int) -> Iterator[tuple[Any, ...]]:
    """Indices that cut an array into one or more blocks of at most that size, in C order."""
    if math.prod(shape) <= most:
        yield (...,)
    elif rows := most // math.prod(shape[1:]):
        yield from ((slice(start, start + rows),) for start in range(0, shape[0], rows))
    else:
        yield from ((row, *rest) for row in range(shape[0]) for rest in _blocks(shape[1:], most))


def _parts(block: Array, x: Operand) -> tuple[Array, ...]:
    """The real one, and any imaginary one, as the loops take them."""
    if not (block.dtype.isnative and block.flags.aligned):
        block = block.astype(x.element.storage)
    return (block.real, block.imag) if block.dtype.kind == "c" else (block,)


def _like(x: Operand, result: Array) -> Any:
    is_bfloat16 = x.element.name == "bfloat16"
    if x.kind is TENSOR:
        torch = sys.modules["torch"]
        tensor = torch.from_numpy(result.view(np.int16) if is_bfloat16 else result)
        return (tensor.view(torch.bfloat16) if is_bfloat16 else tensor).to(
            x.value.device, copy=True
        )
    result = result.view(x.array.dtype) if is_bfloat16 else result
    return result.item() if x.kind is PYTHON_VALUE else result[()]
