"""torch tensors as NumPy arrays. torch is used only if the program has imported it."""

import math
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from ringcoll._arrays.elements import BFLOAT16, Array, Element, element_of
from ringcoll._extension import native

# NumPy asks for huge pages from this size on; torch never does, and its page faults cost more
# than the collective.
_HUGE_PAGES_FROM_BYTES = 4 << 20


class RequiresGrad(Exception):
    """The call must be made a part of the autograd graph, or else be refused."""


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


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
        if (inference, grad) == (torch.is_inference_mode_enabled(), torch.is_grad_enabled()):
            return task()
        with torch.inference_mode(inference), torch.set_grad_enabled(grad):
            return task()

    return run


class _Memory:
    """Tensor.numpy() would stop the tensor's storage from ever being resized; this does not."""

    def __init__(self, tensor: Any, dtype: np.dtype[Any]) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": None
            if tensor.is_contiguous()
            else tuple([stride * dtype.itemsize for stride in tensor.stride()]),
            "typestr": dtype.str,
        }


def check(tensor: Any) -> Element:
    """It raises unless the tensor can travel."""
    torch = sys.modules["torch"]
    element = _element(tensor.dtype)
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"the tensor is on {tensor.device}: ringcoll takes CPU and CUDA tensors")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError("sparse and nested tensors are not supported: pass a dense tensor")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RequiresGrad
    if _in_forward_mode() and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError("the tensor has a forward-mode tangent, which ringcoll would lose")
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own")
    return element


def view(tensor: Any) -> tuple[Array, Element]:
    """The tensor must be on the CPU, and not lazily conjugated or negated."""
    element = check(tensor)
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), element.storage), element
    return np.asarray(_Memory(tensor, element.storage)), element


def mark_written(tensors: list[Any]) -> None:
    """So that autograd refuses a backward pass that needs the old values."""
    increment = sys.modules["torch"].autograd.graph.increment_version
    for tensor in tensors:
        if not tensor.is_inference():
            increment(tensor)


def maker(like: Any, shape: tuple[int, ...], element: Element) -> Callable[[Any], Any]:
    """The quickest way to get a new output, as a function of an input such as `like`."""
    import torch

    large = math.prod(shape) * element.storage.itemsize >= _HUGE_PAGES_FROM_BYTES
    if like is not None and like.shape == shape and like.is_contiguous() and not large:
        return torch.empty_like  # type: ignore[no-any-return]
    return partial(_new_tensor, shape, getattr(torch, element.name), large)


def _new_tensor(shape: tuple[int, ...], dtype: Any, large: bool, like: Any) -> Any:
    torch = sys.modules["torch"]
    tensor = (
        torch.empty(shape, dtype=dtype, device="cpu") if like is None else like.new_empty(shape)
    )
    if native and large:
        native.prefer_huge_pages(tensor.data_ptr(), tensor.numel() * tensor.element_size())
    return tensor


def _in_forward_mode() -> bool:
    return bool(sys.modules["torch"].autograd.forward_ad._current_level >= 0)


@cache
def _element(dtype: Any) -> Element:
    torch = sys.modules["torch"]
    if native:
        _admit_to_cache(torch)
    if dtype == torch.bfloat16:
        return BFLOAT16
    try:
        return element_of(torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)
    except TypeError:
        raise TypeError(f"dtype {dtype} is not supported") from None


def _admit_to_cache(torch: Any) -> None:
    """Tell csrc/fingerprint.c of everything that this package asks of a tensor and DLPack hides."""
    tensor, forward_ad, fx = torch.Tensor, torch.autograd.forward_ad, torch.fx._symbolic_trace
    in_jit, in_func = torch._C._is_tracing, torch._C._are_functorch_transforms_active
    grad_enabled = torch.is_grad_enabled

    def modes() -> int | None:
        """None gives no fingerprint: any tensor may then have a tangent, or be recorded."""
        if forward_ad._current_level >= 0 or fx._is_fx_tracing_flag or in_jit() or in_func():
            return None
        return 1 if grad_enabled() else 0

    names = (tensor.has_names,) if hasattr(tensor, "has_names") else ()
    native.admit_torch(
        getattr(tensor, "__dlpack_c_exchange_api__", None),
        tensor,
        torch.nn.Parameter,
        (attrgetter("requires_grad"), tensor.is_neg, *names),
        (tensor.is_conj,),  # of complex tensors
        modes,
        torch._C._increment_version,  # as mark_written, in every release that has that API
    )
