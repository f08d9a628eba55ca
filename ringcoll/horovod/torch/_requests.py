"""One Horovod call as work for a ring: its tensors, its terms and the ring calls themselves."""

import operator
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import ringcoll as rc
from ringcoll._front import Core, Op, functions, lengths_of, on_these_streams, to_host, write

Tensors = list[torch.Tensor]
JOIN, COMPARE = "join", "compare"
AVERAGE, SUM, ADASUM, MIN, MAX, PRODUCT = range(6)
_OPS = dict(enumerate((rc.Average, rc.Sum, rc.Adasum, rc.Min, rc.Max, rc.Product)))


class Note(NamedTuple):
    """What a rank tells the others in a comparison."""

    pickled: bytes
    withdrawn: tuple[str, ...]  # names of pending calls, cancelled unless every rank has made them


class Summary(NamedTuple):
    """What the other ranks learn of a request before it runs."""

    kind: str
    op: str | None = None
    terms: str = ""
    tensors: tuple[tuple[tuple[int, ...], torch.dtype], ...] = ()
    error: str | None = None
    joined_at: float = 0
    note: Note = Note(b"", ())


def _unchanged(results: Any) -> Any:
    return results


@dataclass(slots=True)
class Request:
    """Running it writes nothing unless the ranks agree, so it can be tried more than once."""

    kind: str
    tensors: Tensors
    finish: Callable[[Any], Any] = _unchanged
    outs: Tensors | None = None
    op: Op | None = None
    terms: str = ""  # what the ranks must agree on, though the ring does not see it
    argument: Any = None  # a broadcast's root, an alltoall's splits, a join's time or a Note
    error: str | None = None
    is_pickle: bool = False  # its one tensor's length is unknown to the other ranks

    def summary(self) -> Summary:
        shapes = tuple((tuple(x.shape), x.dtype) for x in self.tensors if self.kind == "allreduce")
        if self.kind == JOIN:
            return Summary(JOIN, joined_at=self.argument)
        if self.kind == COMPARE and not self.error:
            return Summary(COMPARE, note=self.argument)
        return Summary(self.kind, self.op.name if self.op else None, self.terms, shapes, self.error)

    def run(self, core: Core, name: str | None) -> Any:
        xs, name, call = self.tensors, f"{name or ''}{self.terms}" or None, core.call
        if self.kind == "allreduce":
            return call(functions.GROUPED_ALLREDUCE, xs, self.outs, name, op=self.op, wide=True)
        if self.kind == "reducescatter":
            return call(
                functions.GROUPED_REDUCE_SCATTER,
                xs,
                None,
                name,
                op=self.op,
                wide=True,
                sizes="balanced",
            )
        if self.kind == "allgather" and self.is_pickle:
            return call(functions.ALL_GATHER, xs[0], None, name, return_sizes=True)
        if self.kind == "broadcast" and self.is_pickle:
            return call(functions.BROADCAST, xs[0] if xs else None, None, name, root=self.argument)
        if self.kind == "allgather":
            return call(functions.GROUPED_ALL_GATHER, xs, None, name)
        if self.kind == "broadcast":
            return call(functions.GROUPED_BROADCAST, xs, self.outs, name, root=self.argument)
        if self.kind == "alltoall":
            return call(
                functions.ALL_TO_ALL, xs[0], None, name, sizes=self.argument, return_sizes=True
            )
        if self.kind == COMPARE:
            return dict(enumerate(core.share(self.argument.pickled, name)))
        return call(functions.BARRIER, (), None, None)


def zeros_for(summary: Summary) -> Request:
    """What a rank that has joined adds to an allreduce."""
    zeros = [torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in summary.tensors]
    op = next(op for op in _OPS.values() if op.name == summary.op)
    return Request("allreduce", zeros, outs=zeros, op=op, terms=summary.terms)


def fused(requests: list[Request]) -> Request:
    """Allreduces with one op, as one. Its result is a list with each one's results."""
    tensors = [x for request in requests for x in request.tensors]
    outs = [out for each in requests for out in each.outs or map(torch.empty_like, each.tensors)]

    def split(results: Tensors) -> list[Tensors]:
        remaining = iter(results)
        return [[next(remaining) for _ in request.tensors] for request in requests]

    return Request("allreduce", tensors, split, outs, requests[0].op)


def _on_host(tensors: Tensors) -> Tensors:
    """The tensors as the ring takes them: the same list, if they need no change.

    They are staged when the call is made, since it may be fused with calls from other streams.
    """
    try:
        for x in tensors:
            if x.requires_grad or not x.is_cpu:
                return [x.detach() if x.is_cpu else to_host(x) for x in tensors]
        return tensors
    except AttributeError:
        kinds = ", ".join(sorted({type(x).__name__ for x in tensors}))
        raise TypeError(f"expected torch tensors, not {kinds}") from None


def _deliver(results: Tensors, originals: Sequence[torch.Tensor], in_place: bool) -> Tensors:
    """Back on the originals' devices, or into the originals."""
    outs = [
        x if in_place else result if x.is_cpu else x.new_empty(result.shape)
        for result, x in zip(results, originals)
    ]
    for out, result in zip(outs, results):
        if out is not result:
            write(out, result)
    return outs


def moving(
    kind: str, tensors: Sequence[torch.Tensor], in_place: bool = False, op: Op | None = None
) -> Request:
    """A request whose results need nothing but delivery."""
    originals = list(tensors)
    staged = _on_host(originals)
    request = Request(kind, staged, _unchanged, staged if in_place else None, op)
    if staged is not originals and not all(x.is_cpu for x in originals):
        request.finish = on_these_streams(lambda results: _deliver(results, originals, in_place))
    elif staged is not originals and in_place:
        request.finish = lambda _: originals
    return request


def reduction(
    kind: str,
    tensors: Sequence[torch.Tensor],
    in_place: bool,
    op: int,
    prescale: float,
    postscale: float,
    ranks: int,
) -> Request:
    if op not in _OPS:
        raise ValueError(f"op must be Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    request = moving(kind, tensors, in_place, _OPS[op])
    if kind == "reducescatter" and not all(x.ndim for x in request.tensors):
        raise ValueError("reducescatter cannot cut a tensor with no dimensions")
    divides = False
    for x in request.tensors if op in (AVERAGE, ADASUM) else ():
        divides |= _is_integral(x.dtype)
    if divides and op == ADASUM:
        raise TypeError("Adasum needs floating-point tensors")
    if prescale == postscale == 1 and not divides:
        return request
    return _scaling(request, list(tensors), in_place, (prescale, postscale), ranks, divides)


def _scaling(
    plain: Request,
    originals: Tensors,
    in_place: bool,
    factors: tuple[float, float],
    ranks: int,
    divides: bool,
) -> Request:
    """It `divides` for an average of integers, which the ring will not take."""
    prescale, postscale = factors
    inputs = [_scaled(x, prescale) for x in plain.tensors]
    inputs = [_summands(x, ranks) for x in inputs] if divides else inputs

    def finish(results: Tensors) -> Tensors:
        if divides:
            results = [
                _mean(total, ranks, postscale, x.dtype) for total, x in zip(results, originals)
            ]
        else:
            results = [_scaled(result, postscale) for result in results]
        return _deliver(results, originals, in_place)

    terms = f" with prescale {float(prescale)} and postscale {float(postscale)}"
    if divides:
        terms += f" averaging {sorted({str(x.dtype) for x in originals})}"
    op = rc.Sum if divides else plain.op
    return Request(plain.kind, inputs, on_these_streams(finish), op=op, terms=terms)


def _is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def _scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    if factor == 1:
        return x
    return (x.double() * factor).to(x.dtype) if _is_integral(x.dtype) else x * factor


def _summands(x: torch.Tensor, ranks: int) -> torch.Tensor:
    """Values whose sum over the ranks cannot overflow, and gives the mean."""
    if _is_integral(x.dtype):
        return torch.stack([x.long().div(ranks, rounding_mode="floor"), x.long() % ranks], dim=-1)
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _mean(total: torch.Tensor, ranks: int, factor: float, dtype: torch.dtype) -> torch.Tensor:
    """An integer mean is cut toward zero, as Horovod's is."""
    if not _is_integral(dtype):
        return _scaled(total / ranks, factor).to(dtype)
    quotients, remainders = total.unbind(-1)
    if factor != 1:
        return ((quotients.double() * ranks + remainders) * (factor / ranks)).to(dtype)
    floor = quotients + remainders // ranks
    return (floor + ((floor < 0) & (remainders % ranks != 0))).to(dtype)


def _row_counts(splits: Any) -> list[int]:
    if isinstance(splits, Mapping | Set):
        raise ValueError(f"splits must be a list in rank order, not a {type(splits).__name__}")
    try:
        return list(map(operator.index, splits))
    except (TypeError, RuntimeError):
        raise ValueError(f"splits must hold one integer for each rank, not {splits!r}") from None


def exchange(tensor: torch.Tensor, splits: Any, ranks: int) -> Request:
    (staged,) = _on_host([tensor])
    if not staged.ndim:
        raise ValueError("alltoall cannot cut a tensor with no dimensions")
    rows = len(staged)
    sizes = (
        lengths_of(rows, 0, None, ranks, "give splits") if splits is None else _row_counts(splits)
    )
    if len(sizes) != ranks or min(sizes) < 0 or sum(sizes) > rows:
        raise ValueError(f"splits {sizes} do not cut {rows} rows among {ranks} ranks")

    def finish(results: tuple[torch.Tensor, list[int]]) -> tuple[torch.Tensor, torch.Tensor]:
        arrived = torch.tensor(results[1], dtype=torch.int32, device="cpu")
        return _deliver([results[0]], [tensor], in_place=False)[0], arrived

    return Request("alltoall", [staged[: sum(sizes)]], on_these_streams(finish), argument=sizes)
