"""`allreduce`, in which mpi4py applies Python's operators to the objects."""

import operator
import traceback
from collections.abc import Callable
from math import copysign
from typing import Any

import numpy as np

from ringcoll import RingError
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
from ringcoll.mpi4py._plain import (
    ARRAY,
    DECLINED,
    FORTRAN_ARRAY,
    NUMBERS,
    NUMPY_SCALAR,
    functions_for,
    is_plain,
)
from ringcoll.mpi4py._ring import OTHER_OP, connect, mpi

_FUNCTIONS = functions_for("allreduce", Collective.ALLREDUCE)
# The kinds of Python's numbers, of NumPy's and of arrays for which the ring's ops mean the same.
_AGREEING = {
    "SUM": ("bifc", "biufc", "biufc"),
    "PROD": ("bif", "biuf", "biufc"),
    "BAND BOR BXOR": ("bi", "biu", "biu"),
    "MIN MAX": ("bif", "biuf", ""),
    "LAND LOR LXOR": ("b", "", ""),
}
_KINDS = {name: kinds for names, kinds in _AGREEING.items() for name in names.split()}
_ASK = -1  # in place of a form, where that depends on the value


class _Failure:
    """What an op gives in place of raising, after which mpi4py would leave the others waiting."""

    def __init__(self, error: Exception) -> None:
        self.reason, self.trace = summarize(error).strip(), traceback.format_exception(error)


def _guarded(op: Any) -> Callable[[Any, Any], Any]:
    def combine(a: Any, b: Any) -> Any:
        try:
            return a if type(a) is _Failure else b if type(b) is _Failure else op(a, b)
        except Exception as error:
            return _Failure(error)

    return combine


def _rule(number: int, name: str) -> tuple[Any, dict[type, int], str, Any, list[Function]]:
    """The ring's op, each type's form, the kinds of array, the op for MPI, and the functions."""
    op, kinds = getattr(mpi, name), _KINDS[name]
    forms = {
        scalar: _ASK if kind == "f" and name in ("MIN", "MAX") else form
        for scalar, (form, kind) in NUMBERS.items()
        if kind in kinds[form == NUMPY_SCALAR]
    }
    guarded = _guarded(operator.add if name == "SUM" else op)
    functions = functions_for("allreduce", Collective.ALLREDUCE, number)
    return resolve_op(op), forms | {np.ndarray: _ASK}, kinds[2], guarded, functions


_Op = mpi.Op
_RULES = {getattr(mpi, name).handle: _rule(number, name) for number, name in enumerate(_KINDS, 1)}
_NO_RULE: Any = None, {}, "", None, _FUNCTIONS


def allreduce(self: Any, sendobj: Any, op: Any = mpi.SUM) -> Any:
    if not (call := self._ringcoll.call or connect(self, _FUNCTIONS[0].name)):
        return by_mpi["allreduce"](self, sendobj, op)
    rule = _RULES.get(op.handle if type(op) is _Op else 0, _NO_RULE)
    ring_op, forms, array_kinds, guarded, functions = rule
    if (form := forms.get(type(sendobj), DECLINED)) == _ASK:
        form = _form_of(sendobj, array_kinds)
    if form == DECLINED:
        call(functions[form], (), None, None)
    else:
        x = sendobj.T if form == FORTRAN_ARRAY else sendobj
        if (result := call(functions[form], x, None, None, op=ring_op)) is not NotImplemented:
            return result.T if form == FORTRAN_ARRAY else result
    result = by_mpi["allreduce"](self, sendobj, guarded or _guarded(op))
    if type(result) is _Failure:
        raise _blame(self, sendobj, result)
    return result


def why_declined(sendobj: Any, op: Any = mpi.SUM) -> str | None:
    ring_op, forms, array_kinds, *_ = _RULES.get(op.handle if type(op) is _Op else 0, _NO_RULE)
    form = forms.get(type(sendobj), DECLINED)
    own = f"this {type(sendobj).__name__} needs Python's own operator" if ring_op else OTHER_OP
    return own if (_form_of(sendobj, array_kinds) if form == _ASK else form) == DECLINED else None


def _form_of(term: Any, array_kinds: str) -> int:
    if type(term) is np.ndarray:
        return _order_of(term) if is_plain(term) and term.dtype.kind in array_kinds else DECLINED
    # Python's comparisons leave a NaN, or the sign of a zero, to the order of the ranks.
    is_ordered = term == term and (term != 0 or copysign(1, term) > 0)
    return NUMBERS[type(term)][0] if is_ordered else DECLINED


def _order_of(array: Array) -> int:
    """The form for the memory order that a pickle would give it."""
    if (flags := array.flags).forc:
        return ARRAY if flags.c_contiguous else FORTRAN_ARRAY
    return ARRAY if list(array.strides) == sorted(array.strides, reverse=True) else DECLINED


def _blame(comm: Any, term: Any, failure: _Failure) -> RingError:
    shape = getattr(term, "shape", None)
    facts = f"passed a {type(term).__name__} to allreduce", f"passed shape {shape} to allreduce"
    mismatch = blame_minority(core_of(comm).share(facts), f"the ranks disagree ({failure.reason})")
    error = mismatch or RingError(f"the op of allreduce raised {failure.reason}")
    error.add_note("".join(["In the op:\n", *failure.trace]).rstrip())
    mark_in_step(error)
    return error
