"""The collectives on Python objects. Numbers and arrays travel without a pickle."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from math import copysign
from typing import Any, NamedTuple

import numpy as np

from ringcoll import PeerError
from ringcoll._front import (
    Array,
    Collective,
    Function,
    blame_minority,
    core_of,
    mark_in_step,
    resolve_op,
    summarize,
)
from ringcoll.mpi4py._originals import by_mpi
from ringcoll.mpi4py._ring import Form, barrier_for, connect, mpi, stand_in

_PYTHON_KINDS: dict[type, str] = {bool: "b", int: "i", float: "f", complex: "c"}
_DTYPES = {np.dtype(code) for code in "?bhilqBHILQefdgFDG"}
_SCALAR_KINDS: dict[type, str] = {np.dtype(c).type: np.dtype(c).kind for c in "?bhilqBHILQefdgFDG"}
_MOST_INT64 = 2**63 - 1


def _functions(name: str, collective: Collective) -> list[Function]:
    return [
        barrier_for(name) if f is Form.DECLINED else stand_in(name, collective, f) for f in Form
    ]


_REDUCING = _functions("allreduce", Collective.ALLREDUCE)
_GATHERING = _functions("allgather", Collective.ALL_GATHER)
_EXCHANGING = _functions("alltoall", Collective.ALL_TO_ALL)
_, DECLINED, _NUMBER, _SCALAR, _ARRAY, _FORTRAN_ARRAY, _PICKLE = map(int, Form)

# mpi4py applies Python's operators. NumPy agrees with them for these kinds of number, and of array.
_AGREEING = {
    "SUM": ("biufc", "biufc"),
    "PROD": ("biuf", "biufc"),
    "BAND BOR BXOR": ("biu", "biu"),
    "MIN MAX": ("biuf", ""),
    "LAND LOR LXOR": ("b", ""),
}
_OPS = {
    op.handle: (resolve_op(op), *kinds, names == "MIN MAX")
    for names, kinds in _AGREEING.items()
    for op in map(partial(getattr, mpi), names.split())
}
_Op = mpi.Op


def form_of_term(term: Any, op: Any) -> tuple[int, Any]:
    """And the ring's op."""
    if type(op) is not _Op or not (rule := _OPS.get(op.handle)):
        return DECLINED, None
    ring_op, number_kinds, array_kinds, compares = rule
    if kind := _PYTHON_KINDS.get(type(term)):
        form = _NUMBER
    elif kind := _SCALAR_KINDS.get(type(term)):
        form = _SCALAR if array_kinds or compares else DECLINED  # logical ops give Python's bools
    elif _is_array(term) and term.dtype.kind in array_kinds:
        return _form_of_array(term), ring_op
    else:
        return DECLINED, None
    # Python's comparisons leave a NaN, or the sign of a zero, to the order of the ranks.
    if compares and kind == "f" and (term != term or (term == 0 and copysign(1, term) < 0)):
        return DECLINED, None
    return form if kind in number_kinds else DECLINED, ring_op


def why_declined(sendobj: Any, op: Any = mpi.SUM) -> str | None:
    if form_of_term(sendobj, op)[0] != DECLINED:
        return None
    if form_of_term(False, op)[0] == DECLINED:
        return "an op that is not one of MPI's arithmetic, bitwise or logical ones"
    return f"a {type(sendobj).__name__} that needs Python's own operator"


def _is_array(value: Any) -> bool:
    is_exact = type(value) is np.ndarray
    return is_exact and value.ndim and value.dtype in _DTYPES and not value.dtype.metadata


def _form_of_array(array: Array) -> int:
    """By the memory order that it would have after pickling."""
    flags = array.flags
    if flags.c_contiguous:
        return _ARRAY
    if flags.f_contiguous:
        return _FORTRAN_ARRAY
    return _ARRAY if list(array.strides) == sorted(array.strides, reverse=True) else DECLINED


def allreduce(self: Any, sendobj: Any, op: Any = mpi.SUM) -> Any:
    call = self._ringcoll.call or connect(self, _REDUCING[0].name)
    if not call:
        return by_mpi["allreduce"](self, sendobj, op)
    form, ring_op = form_of_term(sendobj, op)
    if form == DECLINED:
        call(_REDUCING[form], (), None, None)
    else:
        x = sendobj.T if form == _FORTRAN_ARRAY else sendobj
        if (result := call(_REDUCING[form], x, None, None, op=ring_op)) is not NotImplemented:
            return result.T if form == _FORTRAN_ARRAY else result
    errors: list[Exception] = []
    result = by_mpi["allreduce"](self, sendobj, partial(_apply, op, errors))
    if type(result) is _Failure:
        raise _blame(self, sendobj, errors) from next(iter(errors), None)
    return result


class _Failure:
    """What an op that has raised gives instead. mpi4py would leave the other ranks waiting."""


def _apply(op: Callable[[Any, Any], Any], errors: list[Exception], a: Any, b: Any) -> Any:
    try:
        return _Failure() if type(a) is _Failure or type(b) is _Failure else op(a, b)
    except Exception as error:
        errors.append(error)
        return _Failure()


def _blame(comm: Any, term: Any, errors: list[Exception]) -> Exception:
    shape = getattr(term, "shape", None)
    facts = f"passed a {type(term).__name__} to allreduce", f"passed shape {shape} to allreduce"
    everyones, reasons = zip(*core_of(comm).share((facts, list(map(summarize, errors)))))
    rank, reason = next((rank, each[0]) for rank, each in enumerate(reasons) if each)
    mismatch = blame_minority(everyones, f"the ranks disagree ({reason.strip()})")
    error = mismatch or PeerError(f"rank {rank} failed in allreduce with {reason}", [rank])
    mark_in_step(error)
    return error


class _Pieces(NamedTuple):
    """Objects as one array, in which each has a length along the first axis."""

    form: int
    joined: Array
    sizes: list[int]


def _pack(items: list[Any]) -> _Pieces:
    first, kind = items[0], type(items[0])
    if all(type(item) is kind for item in items):
        if kind in _SCALAR_KINDS:
            return _Pieces(_SCALAR, np.array(items, kind), [1] * len(items))
        if kind in _PYTHON_KINDS and (kind is not int or max(map(abs, items)) <= _MOST_INT64):
            return _Pieces(_NUMBER, np.array(items, kind), [1] * len(items))
        # A pickle keeps an array's memory order, and that it is read-only.
        if all(
            _is_array(item)
            and (item.flags.c_contiguous and item.flags.writeable)
            and (item.dtype, item.shape[1:]) == (first.dtype, first.shape[1:])
            for item in items
        ):
            joined = np.concatenate(items) if len(items) > 1 else first
            return _Pieces(_ARRAY, joined, list(map(len, items)))
    pickles = list(map(mpi.pickle.dumps, items))
    return _Pieces(_PICKLE, np.frombuffer(b"".join(pickles), np.uint8), list(map(len, pickles)))


def _unpack(form: int, joined: Array, sizes: list[int]) -> list[Any]:
    if form in (_NUMBER, _SCALAR):
        return joined.tolist() if form == _NUMBER else list(joined)
    pieces = [joined[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]
    return pieces if form == _ARRAY else [mpi.pickle.loads(piece.data) for piece in pieces]


def allgather(self: Any, sendobj: Any) -> Any:
    if call := self._ringcoll.call or connect(self, _GATHERING[0].name):
        try:
            form, x, _ = _pack([sendobj])
        except Exception as error:
            core_of(self).refuse(error, _GATHERING[0].name)
            raise
        result = call(_GATHERING[form], x, None, None, return_sizes=True)
        if result is not NotImplemented:
            return _unpack(form, *result)
    return by_mpi["allgather"](self, sendobj)


def alltoall(self: Any, sendobj: Any) -> Any:
    if call := self._ringcoll.call or connect(self, _EXCHANGING[0].name):
        try:
            sendobj = [None] * self.size if sendobj is None else list(sendobj)
            if len(sendobj) != self.size:
                raise ValueError(f"there are {len(sendobj)} objects for {self.size} ranks")
            form, x, sizes = _pack(sendobj)
        except Exception as error:
            core_of(self).refuse(error, _EXCHANGING[0].name)
            raise
        result = call(_EXCHANGING[form], x, None, None, sizes=sizes, return_sizes=True)
        if result is not NotImplemented:
            return _unpack(form, *result)
    return by_mpi["alltoall"](self, sendobj)
