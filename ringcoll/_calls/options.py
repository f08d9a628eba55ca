"""A call's options: everything but its arrays, its sizes and its name."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._arrays.elements import Element, element_of
from ringcoll._arrays.torch_tensors import is_tensor
from ringcoll._extension import hash_text
from ringcoll._kernels.kernel import Kernel, kernel_for, op_code
from ringcoll._ops import Adasum, Average, Op, check_op, identity_of, resolve_op

_MOST_KERNELS = 64


@dataclass(frozen=True, eq=False, slots=True)
class Function:
    """One of the public functions. With no collective, the call only carries a Refusal."""

    name: str
    collective: Collective | None
    grouped: bool = False

    def label(self, name: object) -> str:
        """A call of it, as messages name it."""
        return self.name if name is None else f"{self.name} {name!r}"


@dataclass(eq=False, slots=True)
class Options:
    """Checked. What a collective does not take is None."""

    collective: Collective
    ranks: int
    op: Op | None = None
    wide: bool | None = None
    axis: int | None = None
    concat_axis: int | None = None
    root: int | None = None
    return_sizes: bool = False
    # Whether the objects that were passed can never stand for other values.
    is_constant: bool = True
    is_adasum: bool = False
    op_code: int = 0
    digest: int = 0
    kernels: dict[Element, Kernel] = field(default_factory=dict)

    def facts(self) -> tuple[tuple[str, object], ...]:
        """What the ranks must agree on. Axes are compared tensor by tensor, as -1 may equal 1."""
        exclusive = self.collective is Collective.EXCLUSIVE_SCAN
        return ("op", self.op), ("root", self.root), ("wide", self.wide), ("exclusive", exclusive)

    def add_kernel(self, element: Element) -> Kernel:
        if self.op:
            check_op(self.op, element)
            if self.collective is Collective.EXCLUSIVE_SCAN:
                identity_of(self.op, element.storage)
        if len(self.kernels) == _MOST_KERNELS:
            self.kernels.clear()
        # Two ranks send no partial result.
        kernel = kernel_for(element, self.op, bool(self.wide) and self.ranks > 2)
        self.kernels[element] = kernel
        return kernel


def read_options(function: Function, ranks: int, given: dict[str, Any]) -> Options:
    try:
        options = _remembered(function, ranks, **given)
    except TypeError:  # either one is unhashable, or this raises again
        return _check(function, ranks, **given)
    return options if options.is_constant else _check(function, ranks, **given)


def _check(function: Function, ranks: int, /, **given: Any) -> Options:
    assert function.collective
    options = Options(function.collective, ranks)
    for key, value in given.items():
        options.is_constant &= not (isinstance(value, np.ndarray) or is_tensor(value))
        if key == "op":
            options.op = resolve_op(value)
        elif key == "exclusive":
            options.collective = Collective.EXCLUSIVE_SCAN if _flag(value, key) else Collective.SCAN
        elif key in ("wide", "return_sizes"):
            setattr(options, key, _flag(value, key))
        elif key != "concat_axis" or value is not None:
            setattr(options, key, integer(value, key))
    if options.root is not None and not 0 <= options.root < ranks:
        raise ValueError(f"root {options.root} is not one of the {ranks} ranks")
    if function.collective is Collective.SCAN and options.op in (Average, Adasum):
        raise ValueError(f"scan does not take op={options.op}, which needs every rank's term")
    options.is_adasum = options.op == Adasum and ranks > 1
    options.op_code = op_code(options.op)
    options.digest = hash_text(f"{function.name} {options.facts()}")
    return options


_remembered = lru_cache(maxsize=256, typed=True)(_check)


def _flag(value: object, what: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{what} must be True or False, not {value!r}")
    return bool(value)


def integer(value: Any, what: str) -> int:
    try:
        return int(operator.index(value))
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None


def read_sizes(sizes: object, ranks: int) -> tuple[int, ...] | str:
    if isinstance(sizes, str) and sizes == "balanced":
        return sizes
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        error = ValueError if isinstance(sizes, str) else TypeError
        raise error(f'sizes must be "balanced" or a list of lengths, not {sizes!r}')
    lengths = tuple(
        [size if type(size) is int else integer(size, "each of sizes") for size in sizes]
    )
    if len(lengths) != ranks or min(lengths) < 0:
        raise ValueError(
            f"sizes must give a length of 0 or more to each of {ranks} ranks, not {list(lengths)}"
        )
    return lengths


def read_empty(shape: Any, dtype: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """The arguments of `empty`, checked by NumPy on an array that takes no memory."""
    element = np.empty((), dtype)
    element_of(element.dtype)
    lengths = tuple(shape) if np.iterable(shape) else (shape,)
    lengths = (*(integer(length, "each length of shape") for length in lengths), *element.shape)
    return np.broadcast_to(element, lengths).shape, element.dtype
