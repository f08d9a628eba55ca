"""mpi4py's ways to spell a buffer, such as `[array, counts, displacements, datatype]`."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ringcoll._front import Array
from ringcoll.mpi4py._ring import ForMpi, mpi

_HOST = 1  # as DLPack numbers devices
# mpi4py gives these the codes of NumPy types whose bits mean something else.
_UNLIKE_NUMPY = ("LOGICAL", "REAL16", "COMPLEX32")
_CODES = {code: np.dtype(code) for code in "?bhilqpBHILQefdgFDG"}
_CODES |= {"c": np.dtype("S1"), "U": np.dtype("U1")}

# MPI's named types that have no gaps, by handle and by code.
DTYPES: dict[int | str, np.dtype[Any]] = {
    datatype.handle: _CODES[datatype.typechar]
    for datatype in vars(mpi).copy().values()
    if isinstance(datatype, mpi.Datatype) and datatype and datatype.typechar in _CODES
    if not any(datatype == getattr(mpi, name) for name in _UNLIKE_NUMPY)
}
DTYPES |= {code: _CODES[code] for code in "?bhilqBHILQfdFD"}


class Message(NamedTuple):
    """A buffer's bytes, and where its blocks lie. Counts and starts are in elements."""

    memory: Array
    dtype: np.dtype[Any]
    counts: list[int]
    starts: list[int]

    def sizes(self) -> list[int]:
        return [count * self.dtype.itemsize for count in self.counts]

    def blocks(self) -> list[Array]:
        starts = (start * self.dtype.itemsize for start in self.starts)
        return [self.memory[start : start + size] for start, size in zip(starts, self.sizes())]

    def whole(self) -> Array | None:
        """The blocks as one view, if they lie side by side in rank order."""
        filled = [(start, count) for start, count in zip(self.starts, self.counts) if count]
        first = end = filled[0][0] if filled else 0
        for start, count in filled:
            if start != end:
                return None
            end += count
        return self.memory[first * self.dtype.itemsize : end * self.dtype.itemsize]

    def joined(self) -> Array:
        """The same, or else a copy."""
        whole = self.whole()
        return np.concatenate(self.blocks()) if whole is None else whole


def is_in_place(spec: Any) -> bool:
    """For a send buffer."""
    first = spec[0] if isinstance(spec, list | tuple) and len(spec) > 1 else spec
    return spec is None or first is mpi.IN_PLACE


def read_blocks(spec: Any, blocks: int, is_written: bool) -> Message:
    """For a buffer with that many blocks of one length."""
    memory, dtype, count, start = _unpack(spec, (tuple, list), is_written)
    start = 0 if start is None else operator.index(start)
    room = len(memory) - start * dtype.itemsize
    if start < 0 or room < 0:
        raise ValueError(f"displacement {start} is outside the buffer")
    if count is None:
        count = _whole_number(room, blocks, dtype)
    count = operator.index(count)
    return _checked(memory, dtype, [count] * blocks, [start + count * i for i in range(blocks)])


def read_vector(spec: Any, blocks: int, is_written: bool) -> Message:
    """For one whose blocks have their own counts and displacements."""
    memory, dtype, counts, starts = _unpack(spec, (tuple,), is_written)
    if counts is None:
        share, extra = divmod(_whole_number(len(memory), 1, dtype), blocks)
        counts = [share + (block < extra) for block in range(blocks)]
    counts = read_counts([counts] * blocks if _is_integer(counts) else counts, blocks)
    if starts is None:
        starts = [0, *accumulate(counts[:-1])]
    elif _is_integer(starts):
        starts = [operator.index(starts) * block for block in range(blocks)]
    return _checked(memory, dtype, counts, read_counts(starts, blocks, "displacements"))


def read_counts(given: Sequence[Any], blocks: int, what: str = "counts") -> list[int]:
    if len(given) != blocks:
        raise ValueError(f"there are {len(given)} {what} for {blocks} ranks")
    return [operator.index(given[block]) for block in range(blocks)]


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not getattr(value, "ndim", 0)


def _whole_number(size: int, blocks: int, dtype: np.dtype[Any]) -> int:
    count, rest = divmod(size, blocks * dtype.itemsize)
    if rest:
        parts = f"{blocks} equal blocks of " * (blocks > 1)
        raise ValueError(f"a buffer of {size} bytes cannot be cut into {parts}{dtype} elements")
    return count


def _checked(memory: Array, dtype: np.dtype[Any], counts: list[int], starts: list[int]) -> Message:
    if min(counts) < 0:
        raise ValueError(f"count {min(counts)} is negative")
    room = len(memory) // dtype.itemsize
    # As in C, a program may pass just the address of a larger array.
    if any(count and not 0 <= start <= room - count for start, count in zip(starts, counts)):
        raise ForMpi("counts that reach beyond the buffer")
    return Message(memory, dtype, counts, starts)


def _unpack(
    spec: Any, pairs: tuple[type, ...], is_written: bool
) -> tuple[Array, np.dtype[Any], Any, Any]:
    """A value of one of the types in `pairs` holds the counts and the displacements."""
    rest: list[Any]
    buffer, *rest = spec if isinstance(spec, list | tuple) and spec else [spec]
    if buffer is not spec and not 1 <= len(rest) <= 3:
        raise ValueError(f"a buffer's list has 2 to 4 items, not {len(spec)}")
    is_typed = len(rest) > 1 or (rest and isinstance(rest[0], mpi.Datatype | str))
    datatype = rest.pop() if is_typed else None
    if len(rest) == 1 and isinstance(rest[0], pairs):
        rest = [*spec[1]]
        if len(rest) != 2:
            raise ValueError(f"this {type(spec[1]).__name__} must hold counts and displacements")
    counts, starts, *_ = *rest, None, None
    try:
        return *_memory(buffer, datatype, is_written), counts, starts
    except ForMpi as error:
        reason = str(error)  # the error itself would keep the caller's arrays in a cycle
    # What mpi4py would not take either gets its error now, while the other ranks can be told.
    trial = mpi.COMM_SELF.Recv_init if is_written else mpi.COMM_SELF.Send_init
    trial([buffer, 0, datatype], mpi.COMM_SELF.Get_rank()).Free()
    raise ForMpi(reason)


def _memory(buffer: Any, datatype: Any, is_written: bool) -> tuple[Array, np.dtype[Any]]:
    with suppress(ValueError):
        datatype = mpi.Datatype.fromcode(datatype) if isinstance(datatype, str) else datatype
    if datatype is not None and not (
        isinstance(datatype, mpi.Datatype) and datatype.handle in DTYPES
    ):
        raise ForMpi("a derived datatype, or one that NumPy lacks")
    array = np.empty(0, np.uint8) if buffer is None and datatype is not None else _array(buffer)
    dtype = array.dtype if datatype is None else DTYPES[datatype.handle]
    is_usable = array.flags.forc and (array.flags.writeable or not is_written)
    if not is_usable or array.dtype.hasobject or dtype not in _CODES.values():
        raise ForMpi("a buffer that only mpi4py can read")
    return array.reshape(-1, order="A").view(np.uint8), dtype


def _array(buffer: Any) -> Array:
    if isinstance(buffer, np.ndarray):
        return np.asarray(buffer)
    if not isinstance(buffer, mpi.buffer):  # which can hide a device's address
        with suppress(Exception):
            return np.asarray(memoryview(buffer))
        with suppress(Exception):
            if buffer.__dlpack_device__()[0] == _HOST:
                # This excludes exporters before DLPack 1.0, some of which crash NumPy.
                return np.from_dlpack(buffer, copy=False)
    raise ForMpi("a buffer that may not be in the host's memory")
