"""`allgather` and `alltoall`, which give a list with an object from each rank."""

from typing import Any

import numpy as np

from ringcoll._front import Array, Collective, core_of
from ringcoll.mpi4py._originals import by_mpi
from ringcoll.mpi4py._plain import (
    ARRAY,
    NUMBER,
    NUMBERS,
    NUMPY_SCALAR,
    PICKLE,
    functions_for,
    is_plain,
)
from ringcoll.mpi4py._ring import connect, mpi

_GATHERING = functions_for("allgather", Collective.ALL_GATHER)
_EXCHANGING = functions_for("alltoall", Collective.ALL_TO_ALL)
_BYTE = np.dtype(np.uint8)
_MOST_INT64 = 2**63 - 1


def _form_of_item(item: Any) -> int:
    if number := NUMBERS.get(type(item)):
        return PICKLE if type(item) is int and abs(item) > _MOST_INT64 else number[0]
    # A pickle keeps an array's memory order, and that it is read-only.
    is_array = type(item) is np.ndarray and is_plain(item) and item.flags.carray
    return ARRAY if is_array else PICKLE


def _pack(items: list[Any]) -> tuple[int, Array, list[int] | None]:
    """Their form, the items as one array, and each one's length in that."""
    forms = set(map(_form_of_item, items))
    form = forms.pop() if len(forms) == 1 else PICKLE
    if form == ARRAY and len({(item.dtype, item.shape[1:]) for item in items}) == 1:
        return form, np.concatenate(items), list(map(len, items))
    if form in (NUMBER, NUMPY_SCALAR) and len(set(map(type, items))) == 1:
        return form, np.array(items, type(items[0])), None
    pickles = list(map(mpi.pickle.dumps, items))
    return PICKLE, np.frombuffer(b"".join(pickles), _BYTE), list(map(len, pickles))


def _unpack(form: int, joined: Any, sizes: list[int]) -> Any:
    if form == NUMBER:
        return joined.tolist()
    if form == NUMPY_SCALAR:
        return list(joined)
    items, end, loads = [], 0, mpi.pickle.loads
    joined = joined if form == ARRAY else memoryview(joined)
    for size in sizes:
        piece = joined[end : (end := end + size)]
        items.append(piece if form == ARRAY else loads(piece))
    return items


def allgather(self: Any, sendobj: Any) -> Any:
    if call := self._ringcoll.call or connect(self, _GATHERING[0].name):
        x = sendobj
        if (form := _form_of_item(sendobj)) == PICKLE:
            try:
                x = np.frombuffer(mpi.pickle.dumps(sendobj), _BYTE)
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
