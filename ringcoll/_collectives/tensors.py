"""Users' arrays, tensors and scalars, seen as NumPy arrays."""

import math
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ringcoll._arrays.meaning import Meaning, meaning_of, refuse_mask
from ringcoll._elements import BFLOAT16, Array, Element, element_of
from ringcoll._kernels.extension import native

PYTHON_SCALARS = (bool, int, float, complex)

# NumPy asks for huge pages from this size on; torch never does, and its page faults cost more
# than the collective.
_HUGE_PAGES_FROM_BYTES = 4 << 20


class Operand(NamedTuple):
    """`array` is a view of `value`, if `value` has memory to view."""

    value: Any
    array: Array
    element: Element
    meaning: Meaning | None = None


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, getattr(torch, "Tensor", ()))


def wants_grad(values: Iterable[object]) -> bool:
    torch = sys.modules.get("torch")
    flags = (getattr(value, "requires_grad", False) for value in values)
    return bool(torch and any(flags) and torch.is_grad_enabled())


def in_this_grad_mode(task: Callable[[], Any]) -> Callable[[], Any]:
    """For running `task` in another thread, which has a grad mode of its own."""
    if not (torch := sys.modules.get("torch")):
        return task
    inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run() -> Any:
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            return task()

    return run


def read_input(value: Any) -> Operand:
    if is_tensor(value):
        return Operand(value, *_view_tensor(value.resolve_conj().resolve_neg()), meaning_of(value))
    meaning = None if type(value) is np.ndarray else meaning_of(value)
    refuse_mask(array := np.asanyarray(value))
    array = np.asarray(array)
    element = element_of(array.dtype)
    array = array.view(element.storage) if element is BFLOAT16 else array
    return Operand(value, array, element, meaning)


def read_output(value: Any) -> Operand:
    if not (isinstance(value, np.ndarray) or is_tensor(value)):
        raise TypeError(f"out must be a NumPy array or a torch tensor, not {type(value).__name__}")
    if is_tensor(value) and (value.is_conj() or value.is_neg()):
        raise ValueError("out is a lazily conjugated or negated view, which cannot be written")
    operand = read_input(value)
    array = operand.array
    if not array.flags.writeable:
        raise ValueError("out is read-only")
    if array.size and not array.flags.c_contiguous and _overlaps_itself(array):
        raise ValueError("out overlaps itself: several of its elements share one place in memory")
    return operand


def _overlaps_itself(array: Array) -> bool:
    reach = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape)):
        if length > 1 and stride < reach:
            return True
        reach += stride * (length - 1)
    return False


def new_output(like: Operand, shape: tuple[int, ...]) -> Operand:
    if is_tensor(like.value):
        return read_input(_new_tensor(shape, like.value))
    bfloat16 = like.element is BFLOAT16
    return read_input(
        np.empty(shape, np.asarray(like.value).dtype if bfloat16 else like.array.dtype)
    )


def tensor_maker(like: Operand, shape: tuple[int, ...]) -> Callable[[Any], Any] | None:
    """The quickest way to get a new output tensor from a contiguous input tensor."""
    if not is_tensor(like.value):
        return None
    if shape == like.array.shape and like.array.nbytes < _HUGE_PAGES_FROM_BYTES:
        return sys.modules["torch"].empty_like  # type: ignore[no-any-return]
    return partial(_new_tensor, shape)


def _new_tensor(shape: tuple[int, ...], like: Any) -> Any:
    tensor = like.new_empty(shape)
    size = math.prod(shape) * like.element_size()
    if native and size >= _HUGE_PAGES_FROM_BYTES:
        native.prefer_huge_pages(tensor.data_ptr(), size)
    return tensor


class _TensorMemory:
    """Tensor.numpy() would stop the tensor's storage from ever being resized; this does not."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple([stride * dtype.itemsize for stride in tensor.stride()]),
            "typestr": dtype.str,
        }


def mark_written(tensor: Any) -> None:
    """So that autograd refuses a backward pass that needs the old values."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def _in_forward_mode() -> bool:
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


_may_hide_more = _in_forward_mode


def _view_tensor(tensor: Any) -> tuple[Array, Element]:
    torch = sys.modules["torch"]
    element = _tensor_element(tensor.dtype)
    if not tensor.is_cpu:
        raise TypeError(f"the tensor is on {tensor.device}: ringcoll takes CPU tensors")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("sparse and nested tensors are not supported: pass a dense tensor")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "the tensor requires grad, and only allreduce, reduce_scatter and all_gather have "
            "gradients, with Sum or Average and no out=: pass tensor.detach(), or use no_grad()"
        )
    if _in_forward_mode() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError("the tensor has a forward-mode tangent, which ringcoll would lose")
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), element.storage), element
    if not tensor.data_ptr():
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own")
    return np.asarray(_TensorMemory(tensor, element.storage)), element


@cache
def _tensor_element(dtype: Any) -> Element:
    torch = sys.modules["torch"]
    if native:
        exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        native.admit_torch(torch.Tensor, torch.nn.Parameter, exchange, _may_hide_more, mark_written)
    if dtype == torch.bfloat16:
        return BFLOAT16
    try:
        return element_of(torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)
    except TypeError:
        raise TypeError(f"dtype {dtype} is not supported") from None
