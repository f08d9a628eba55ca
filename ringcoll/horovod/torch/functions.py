"""Broadcasting and gathering models, optimizers and Python objects."""

import io
import pickle
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ringcoll.horovod._pickling import dumps
from ringcoll.horovod.common.process_sets import ProcessSet, global_process_set
from ringcoll.horovod.torch._calls import broadcasting
from ringcoll.horovod.torch._session import rank
from ringcoll.horovod.torch.mpi_ops import broadcast_, grouped_allgather


def broadcast_parameters(params: Any, root_rank: int) -> None:
    """In place, in one fused call. `params` is a state_dict, (name, tensor) pairs or tensors."""
    if isinstance(params, Mapping):
        params = sorted(params.items(), key=lambda item: item[0])
    elif not isinstance(params, Iterable) or isinstance(params, str | torch.Tensor):
        raise ValueError(f"params must be a state_dict or a list, not {type(params).__name__}")
    values = [each[1] if isinstance(each, tuple) else each for each in params]
    tensors = list(filter(torch.is_tensor, values))
    broadcasting(root_rank, "parameters", global_process_set, in_place=True).run(tensors)


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    """Give every rank the root's state and options, whether or not it has taken a step."""
    saved = io.BytesIO()
    if rank() == root_rank:
        torch.save(optimizer.state_dict(), saved)
    data = broadcast_object(saved.getvalue(), root_rank, "optimizer state")
    if rank() != root_rank:
        optimizer.load_state_dict(torch.load(io.BytesIO(data), "cpu", weights_only=False))


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    data = _as_tensor(obj) if rank() == root_rank else None
    length = torch.tensor(0 if data is None else len(data), device="cpu")
    broadcast_(length, root_rank, name and f"{name} length", process_set)
    if data is None:
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    broadcast_(data, root_rank, name, process_set)
    return obj if rank() == root_rank else pickle.loads(data.numpy())


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    own = _as_tensor(obj)
    data, lengths = grouped_allgather([own, torch.tensor([len(own)], device="cpu")], name)
    return [pickle.loads(part.numpy()) for part in data.split(lengths.tolist())]


def _as_tensor(obj: object) -> torch.Tensor:
    return torch.frombuffer(bytearray(dumps(obj)), dtype=torch.uint8)
