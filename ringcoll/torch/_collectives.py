"""torch.distributed's collectives in terms of ringcoll's. None of these tensors requires grad."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed import ReduceOp

import ringcoll as rc
from ringcoll._arrays.staging import write

Tensors = list[torch.Tensor]

_OPS: dict[str, Any] = {
    "SUM": rc.Sum,
    "PREMUL_SUM": rc.Sum,
    "AVG": rc.Average,
    "PRODUCT": rc.Product,
    "MIN": rc.Min,
    "MAX": rc.Max,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}
# By a ReduceOp's hash, which is its number. Asking for its name takes longer than a small call.
UNSCALED_OPS = {
    hash(ReduceOp(getattr(ReduceOp, name))): op for name, op in _OPS.items() if name != "PREMUL_SUM"
}
# For the tensors of one rank. Gloo's average counts the ranks, not the tensors.
_LOCAL_OPS = {
    rc.Sum: torch.add,
    rc.Average: torch.add,
    rc.Product: torch.mul,
    rc.Min: torch.minimum,
    rc.Max: torch.maximum,
    np.bitwise_and: torch.bitwise_and,
    np.bitwise_or: torch.bitwise_or,
    np.bitwise_xor: torch.bitwise_xor,
}


class Reduction(NamedTuple):
    op: Any
    factor: Any = None

    @classmethod
    def of(cls, options: Any) -> "Reduction":
        if options is None:
            return cls(rc.Sum)
        if op := UNSCALED_OPS.get(hash(options.reduceOp)):
            return cls(op)
        name = options.reduceOp.op.name
        factor = options.reduceOp.__getstate__()[1] if name == "PREMUL_SUM" else None
        return cls(_OPS.get(name, name), factor)

    def scaled(self, xs: Tensors) -> Tensors:
        return xs if self.factor is None else [x * self.factor for x in xs]


@contextmanager
def _checking(comm: rc.Ring, collective: str) -> Iterator[None]:
    """An error in here reaches the other ranks too."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError) as error:
        raise comm._communicator.refuse(error, collective) from None


def allreduce(xs: Tensors, reduction: Reduction, *, comm: rc.Ring) -> None:
    """All the tensors of all the ranks are terms of one reduction, and each gets its result."""
    if len(xs) == 1:
        return allreduce_coalesced(xs, reduction, comm=comm)
    with _checking(comm, "all_reduce"):
        _check_alike(xs)
        total = functools.reduce(_LOCAL_OPS[reduction.op], xs)
    allreduce_coalesced([total], reduction, comm=comm)
    for x in xs:
        write(x, total)


def allreduce_coalesced(xs: Tensors, reduction: Reduction, *, comm: rc.Ring) -> None:
    if len(xs) == 1 and xs[0].is_sparse and reduction.op == rc.Sum:
        (x,) = reduction.scaled(xs)
        pieces = [x._indices().T, x._values()]
        indices, values = rc.grouped_all_gather(pieces, comm=comm, name=f"sparse {list(x.shape)}")
        total = torch.sparse_coo_tensor(indices.T, values, x.shape, check_invariants=True)
        write(xs[0], total.coalesce())
    else:
        rc.grouped_allreduce(reduction.scaled(xs), op=reduction.op, out=xs, comm=comm)


def reduce(xs: Tensors, reduction: Reduction, root: int, *, comm: rc.Ring) -> None:
    _check_root(root, "reduce", comm)
    if len(xs) == 1:
        rc.reduce(reduction.scaled(xs)[0], root, op=reduction.op, out=xs[0], comm=comm)
        return
    # There is no grouped reduce, and a call for each tensor could fail after some are written.
    out, name = xs if rc.rank(comm) == root else None, f"reduce to {root}"
    rc.grouped_allreduce(reduction.scaled(xs), op=reduction.op, out=out, comm=comm, name=name)


def broadcast(xs: Tensors, root: int, index: int, *, comm: rc.Ring) -> None:
    """Every tensor gets the root's `xs[index]`."""
    with _checking(comm, "broadcast"):
        _check_alike(xs)
        if not 0 <= index < len(xs):
            raise ValueError(f"rootTensor is {index}, but the list has {len(xs)} tensors")
    source = [xs[index]]
    rc.grouped_broadcast(source, root, out=source, comm=comm)
    for x in xs[:index] + xs[index + 1 :]:
        write(x, xs[index])


def all_gather_single(outs: Tensors, xs: Tensors, *, comm: rc.Ring) -> None:
    with _checking(comm, "all_gather_into_tensor"):
        # A new leading axis makes any difference between the ranks' shapes a mismatch.
        parts = [_apart_from(out, x).unsqueeze(0) for out, x in zip(outs, xs, strict=True)]
        wholes = [_stacked(out, x, comm) for out, x in zip(outs, xs)]
    rc.grouped_all_gather(parts, out=wholes, comm=comm)
    _copy_unless_viewed(outs, wholes)


def reduce_scatter_single(
    outs: Tensors, xs: Tensors, reduction: Reduction, *, comm: rc.Ring
) -> None:
    with _checking(comm, "reduce_scatter_tensor"):
        wholes = [_stacked(x, out, comm) for out, x in zip(outs, reduction.scaled(xs), strict=True)]
        parts = [_apart_from(x, out).unsqueeze(0) for out, x in zip(outs, xs)]
    rc.grouped_reduce_scatter(wholes, op=reduction.op, out=parts, comm=comm)
    _copy_unless_viewed(outs, parts)


def all_gather(lists: list[Tensors], xs: Tensors, *, comm: rc.Ring) -> None:
    """`lists[i][rank]` gets that rank's `xs[i]`. Ranks' sizes may differ, if the lists say so."""
    with _checking(comm, "all_gather"):
        for outs, x in zip(lists, xs, strict=True):
            _check_list(outs, x, comm)
    alike = all(out.shape == x.shape for outs, x in zip(lists, xs) for out in outs)
    name = None if alike else f"sizes {[[out.numel() for out in outs] for outs in lists]}"
    parts = [x.unsqueeze(0) if alike else x.reshape(-1) for x in xs]
    for outs, whole in zip(lists, rc.grouped_all_gather(parts, comm=comm, name=name)):
        _split_into(outs, whole)


def reduce_scatter(
    outs: Tensors, lists: list[Tensors], reduction: Reduction, *, comm: rc.Ring
) -> None:
    for out, xs in zip(outs, lists):
        with _checking(comm, "reduce_scatter"):
            _check_list(xs, out, comm)
            whole = torch.cat([x.reshape(-1) for x in reduction.scaled(xs)])
        sizes = [x.numel() for x in xs]
        _split_into([out], rc.reduce_scatter(whole, op=reduction.op, sizes=sizes, comm=comm))


def all_to_all(outs: Tensors, xs: Tensors, *, comm: rc.Ring) -> None:
    with _checking(comm, "all_to_all"):
        whole = torch.cat([x.reshape(-1) for x in _per_rank(xs, outs, "all_to_all", comm)])
    sizes = _agreed_sizes(outs, xs, comm)
    _split_into(outs, rc.all_to_all(whole, sizes=sizes, comm=comm))


def all_to_all_single(
    out: torch.Tensor, x: torch.Tensor, out_rows: list[int], x_rows: list[int], *, comm: rc.Ring
) -> None:
    with _checking(comm, "all_to_all_single"):
        outs, xs = _split_rows(out, out_rows, comm), _split_rows(x, x_rows, comm)
    if len(xs) != rc.size(comm) or not out.is_contiguous() or _share_storage(out, x):
        return all_to_all(outs, xs, comm=comm)
    sizes = _agreed_sizes(outs, xs, comm)
    rc.all_to_all(x.reshape(-1), sizes=sizes, out=out.view(-1), comm=comm)


def gather(outs: Tensors, x: torch.Tensor, root: int, *, comm: rc.Ring) -> None:
    _check_root(root, "gather", comm)
    sizes = rc.gather(np.array([x.numel()]), root, comm=comm)
    if sizes is not None:
        with _checking(comm, "gather"):
            _check_arriving(enumerate(sizes), _per_rank(outs, [x], "gather", comm))
    if (whole := rc.gather(x.reshape(-1), root, comm=comm)) is not None:
        _split_into(outs, whole)


def gather_single(out: torch.Tensor, x: torch.Tensor, root: int, *, comm: rc.Ring) -> None:
    if rc.rank(comm) != root:
        return gather([], x, root, comm=comm)
    with _checking(comm, f"gather to {root}"):
        whole = _stacked(out, x, comm)
    gather(list(whole), x, root, comm=comm)
    return _copy_unless_viewed([out], [whole])


def scatter(out: torch.Tensor, xs: Tensors, root: int, *, comm: rc.Ring) -> None:
    _check_root(root, "scatter", comm)
    whole = sizes = None
    if rc.rank(comm) == root:
        with _checking(comm, "scatter"):
            whole = torch.cat([x.reshape(-1) for x in _per_rank(xs, [out], "scatter", comm)])
        sizes = [x.numel() for x in xs]
    name = str(out.dtype)  # which the ranks that pass None would otherwise take from the root
    (size,) = rc.scatter(sizes, root, comm=comm, name=name)
    with _checking(comm, "scatter"):
        _check_arriving([(root, size)], [out])
    is_direct = out.is_contiguous()  # `whole` is a copy, so the two cannot overlap
    part = out.view(-1) if is_direct else out.new_empty(out.numel())
    rc.scatter(whole, root, sizes=sizes, out=part, comm=comm, name=name)
    if not is_direct:
        _split_into([out], part)


def _per_rank(xs: Tensors, others: Tensors, collective: str, comm: rc.Ring) -> Tensors:
    """`xs`, if it has a tensor for each rank, and the dtype of `others`."""
    if len(xs) != rc.size(comm):
        raise ValueError(f"{collective} needs one tensor for each of {rc.size(comm)} ranks")
    if len({x.dtype for x in xs + others}) > 1:
        raise TypeError(f"{collective} needs tensors of one dtype")
    return xs


def _agreed_sizes(outs: Tensors, xs: Tensors, comm: rc.Ring) -> list[int]:
    """Those of `xs`. A rank that expects others reports it in place of its next call."""
    sizes = [x.numel() for x in xs]
    arriving = rc.all_to_all(np.array(sizes), comm=comm)
    with _checking(comm, "all_to_all"):
        _check_arriving(enumerate(arriving), _per_rank(outs, xs, "all_to_all", comm))
    return sizes


def _check_arriving(sizes: Iterable[tuple[int, int]], outs: Tensors) -> None:
    for (rank, size), out in zip(sizes, outs):
        if size != out.numel():
            message = f"rank {rank} sends {size} elements where {out.numel()} are expected"
            raise rc.MismatchError(message, [rank])


def _share_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    first, second = sorted((x.untyped_storage() for x in (one, other)), key=lambda s: s.data_ptr())
    return bool(second.data_ptr() < first.data_ptr() + first.nbytes())


def _split_rows(x: torch.Tensor, rows: list[int], comm: rc.Ring) -> Tensors:
    ranks = rc.size(comm)
    if not rows and len(x) % ranks:
        raise ValueError(f"{len(x)} rows do not divide among {ranks} ranks")
    return list(x.split(rows or [len(x) // ranks] * ranks))


def _check_root(root: int, collective: str, comm: rc.Ring) -> None:
    with _checking(comm, collective):
        if not 0 <= root < rc.size(comm):
            raise ValueError(f"root {root} is not one of the {rc.size(comm)} ranks")


def _check_alike(xs: Tensors) -> None:
    if len({(x.shape, x.dtype) for x in xs}) != 1:
        raise ValueError("the list needs one tensor, or several of one shape and dtype")


def _check_list(parts: Tensors, own: torch.Tensor, comm: rc.Ring) -> None:
    if len(parts) != rc.size(comm):
        raise ValueError(f"the list has {len(parts)} tensors for {rc.size(comm)} ranks")
    if any(part.dtype != own.dtype for part in parts):
        raise TypeError(f"the list's tensors must all be {own.dtype}")
    if (size := parts[rc.rank(comm)].numel()) != own.numel():
        raise ValueError(f"this rank's tensor has {own.numel()} elements, but {size} in the list")


def _stacked(whole: torch.Tensor, part: torch.Tensor, comm: rc.Ring) -> torch.Tensor:
    if whole.numel() != rc.size(comm) * part.numel():
        raise ValueError(
            f"shape {list(whole.shape)} is not {rc.size(comm)} times {list(part.shape)}"
        )
    return whole.reshape(rc.size(comm), *part.shape)


def _apart_from(whole: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """torch lets a rank's part lie inside the whole, and FSDP does that. ringcoll does not."""
    inside = 0 <= part.data_ptr() - whole.data_ptr() < whole.numel() * whole.element_size()
    return part.clone() if inside else part


def _copy_unless_viewed(outs: Tensors, results: Tensors) -> None:
    for out, result in zip(outs, results):
        if out.data_ptr() != result.data_ptr():
            write(out, result.view(out.shape))


def _split_into(outs: Tensors, whole: torch.Tensor) -> None:
    for out, part in zip(outs, whole.view(-1).split([out.numel() for out in outs])):
        write(out, part.view(out.shape))
