"""Which gradients are sparse. A gradient's `sparse_dim` is 0 here if it is dense."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ringcoll._torch_private import sparse_count
from ringcoll.horovod.torch._parameters import parameters_of

_TABLES = torch.nn.Embedding, torch.nn.EmbeddingBag
_TAKE_SPARSE = {"Optimizer", "SGD", "Adagrad", "SparseAdam"}


class Form(NamedTuple):
    sparse_dim: int
    certain: bool  # false for a guess, by a rank that has no gradient


def form_of(parameter: torch.Tensor, guess: int) -> Form:
    if (grad := parameter.grad) is None:
        return Form(guess, False)
    return Form(grad.sparse_dim(), sparse_count(grad) > 0) if grad.is_sparse else Form(0, True)


def common_sparse_dim(forms: Iterable[Form]) -> int:
    """Dense if the ranks' gradients differ, as their sum would be in one process."""
    distinct = set(forms)
    certain = [form.sparse_dim for form in distinct if form.certain]
    if not certain:
        return max(form.sparse_dim for form in distinct)
    return 0 if certain[1:] else certain[0]


def default_sparse_dim(optimizer: Any) -> int:
    return int(isinstance(optimizer, torch.optim.SparseAdam))


def _zeros(parameter: torch.Tensor, sparse_dim: int) -> torch.Tensor:
    if not sparse_dim:
        return torch.zeros_like(parameter)
    indices = parameter.new_empty((sparse_dim, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dim:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True)


def zero_missing_gradients(optimizer: Any, model: Any) -> None:
    modules = model.modules() if model is not None else ()
    tables = {m.weight for m in modules if isinstance(m, _TABLES) and m.sparse}
    for parameter in parameters_of(optimizer):
        if parameter.requires_grad and parameter.grad is None:
            is_table = parameter in tables and not refuses_sparse(optimizer, parameter)
            parameter.grad = _zeros(parameter, 1 if is_table else default_sparse_dim(optimizer))


def conform(parameter: torch.Tensor, sparse_dim: int) -> None:
    """Give the gradient the form on which the ranks have settled."""
    own = form_of(parameter, sparse_dim)
    if not own.certain:
        parameter.grad = _zeros(parameter, sparse_dim)
    elif own.sparse_dim != sparse_dim:
        parameter.grad = parameter.grad.to_dense()


def refuses_sparse(optimizer: Any, parameter: torch.Tensor) -> bool:
    """Whether torch's own optimizer would raise for a sparse gradient."""
    bases = {c.__name__ for c in type(optimizer).__mro__ if c.__module__.startswith("torch.optim")}
    group = next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))
    return bool(bases - _TAKE_SPARSE or group.get("weight_decay") or group.get("fused"))
