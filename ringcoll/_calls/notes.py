"""What a rank's digest cannot tell the others travels beside it, in a note.

A note is a word that is the same on all ranks that make the same call, and then the rank's news.
All ranks' news, in rank order, completes the description. csrc/notes.c is the twin.
"""

import marshal
from typing import Any

import numpy as np

from ringcoll._arrays.elements import Element, pack_dtype, unpack_dtype
from ringcoll._arrays.meaning import Meaning
from ringcoll._arrays.operands import Kind, Operand, stand_in
from ringcoll._extension import as_bytes
from ringcoll._transport.limits import NOTE_BYTES

WORD = 8


def words_of(data: bytes) -> tuple[int, ...]:
    return tuple(memoryview(data).cast("q"))


def shortened(note: bytes) -> bytes:
    """If it does not fit in an opening, minus the size of its news stands in for the news."""
    return note if len(note) <= NOTE_BYTES else note[:WORD] + as_bytes([WORD - len(note)])


def news_bytes(note: bytes) -> int:
    """Of a note that may have been shortened."""
    return max(len(note) - WORD, -words_of(note)[-1] if len(note) == 2 * WORD else 0)


def write_type(element: Element, dtype: np.dtype[Any], meaning: Meaning | None) -> bytes:
    # Later versions of the format depend on reference counts.
    packed = marshal.dumps((pack_dtype(element, dtype), meaning and tuple(meaning)), 2)
    return packed + bytes(-len(packed) % WORD)


def write_roots_input(x: Operand, lengths: tuple[int, ...]) -> bytes:
    words = x.kind.value, x.array.ndim, *x.array.shape, *lengths
    return as_bytes(words) + write_type(x.element, x.array.dtype, x.meaning)


def read_roots_input(news: bytes, chunks: int) -> tuple[Operand, tuple[int, ...]]:
    """And the lengths of its chunks."""
    kind, ndim, *words = words_of(news)
    packed, meaning = marshal.loads(news[(2 + ndim + chunks) * WORD :])
    dtype = unpack_dtype(packed, for_torch=Kind(kind) is Kind.TENSOR)
    operand = stand_in(tuple(words[:ndim]), *dtype, Kind(kind), meaning and Meaning(*meaning))
    return operand, tuple(words[ndim : ndim + chunks])
