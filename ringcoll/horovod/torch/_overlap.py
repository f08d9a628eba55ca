"""Tensors that share memory: tied weights, views of a flat buffer, and expanded tensors."""

import torch

from ringcoll.horovod.torch._parameters import Named


def overlapping(tensors: Named) -> list[str]:
    """Those that may have an element in the same place as another, of theirs or another tensor."""
    spans = sorted(
        (str(x.device), x.data_ptr(), _reach(x), name)
        for name, x in tensors.items()
        if x.layout == torch.strided and x.numel()
    )
    found = {name for *_, name in spans if _expanded_dims(tensors[name])}
    furthest, furthest_name = ("", 0), ""
    for device, start, reach, name in spans:
        if (device, start) < furthest:
            found |= {name, furthest_name}
        if (device, start + reach) > furthest:
            furthest, furthest_name = (device, start + reach), name
    return sorted(found)


def _reach(x: torch.Tensor) -> int:
    elements = 1 + sum(stride * (length - 1) for stride, length in zip(x.stride(), x.shape))
    return int(elements * x.element_size())


def _expanded_dims(x: torch.Tensor) -> list[int]:
    return [dim for dim, stride in enumerate(x.stride()) if not stride and x.shape[dim] > 1]


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    """`copy_`, which itself refuses an expanded target."""
    target = target.detach()
    for dim in _expanded_dims(target):
        target, source = target.narrow(dim, 0, 1), source.narrow(dim, 0, 1)
    target.copy_(source)


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch.equal(a, b) or ((a == b) | (a.isnan() & b.isnan())).all())
