"""Merges the ranks' text into one file, so that lines stay whole and prompts still show.

An unfinished line is shown after a moment. The other ranks then wait for its end, for a while.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

_SHOW_AFTER_SECONDS = 0.1
_INTERRUPT_AFTER_SECONDS = 2.0
_MOST_HELD_BYTES = 64 << 20
# A line that a carriage return draws again, such as a progress bar.
_REDRAWN = re.compile(rb"[^\r\n]*\r(?!\n)")


class Stream(NamedTuple):
    rank: int | None  # None for the launcher and mpiexec
    stream: str
    tag: bytes


@dataclass
class _Held:
    since: float
    text: bytearray = field(default_factory=bytearray)
    finished_bytes: int = 0  # up to the last newline


class Lines:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._now = 0.0
        self._held: dict[Stream, _Held] = {}
        self._open: Stream | None = None  # whose unfinished line the file ends in
        self._redrawn = False  # whether that line is
        self._last_byte = b"\n"
        self._interrupted: set[Stream] = set()
        self._ranks: set[int | None] = set()

    def add(self, source: Stream, text: bytes) -> None:
        self._ranks.add(source.rank)
        held = self._held.setdefault(source, _Held(self._now))
        if end := text.rfind(b"\n") + 1:
            held.finished_bytes = len(held.text) + end
        held.text += text

    def advance(self, seconds: float) -> None:
        """Let time pass, and write what is due."""
        self._now += seconds
        if self._open in self._held:
            held = self._held[self._open]
            self._release(self._open, held.finished_bytes or len(held.text))
        for source, held in list(self._held.items()):
            if held.finished_bytes and self._waited(held, self._patience(source)):
                self._release(source, held.finished_bytes)
        for source, held in list(self._held.items()):
            if self._waited(held, max(self._patience(source), _SHOW_AFTER_SECONDS)):
                self._release(source, len(held.text))

    def finish(self) -> None:
        """What a single rank wrote, without tags, keeps its exact bytes: it may not be text."""
        while self._held:
            self.advance(_INTERRUPT_AFTER_SECONDS * 2)
        if self._open and (self._open.tag or len(self._ranks) > 1):
            self._write(b"\n")

    def _patience(self, source: Stream) -> float:
        """How long the source waits for the open line's end."""
        return 0 if self._open in (None, source) or self._redrawn else _INTERRUPT_AFTER_SECONDS

    def _waited(self, held: _Held, seconds: float) -> bool:
        return self._now - held.since >= seconds or len(held.text) > _MOST_HELD_BYTES

    def _release(self, source: Stream, length: int) -> None:
        held = self._held.pop(source)
        text = bytes(held.text[:length])
        if rest := held.text[length:]:
            self._held[source] = _Held(self._now, rest)
        if source in self._interrupted:
            self._interrupted.remove(source)
            text = text.removeprefix(b"\n")  # the interruption has ended the line already
        if text:
            self._show(source, text)

    def _show(self, source: Stream, text: bytes) -> None:
        if self._open and (self._open.rank, self._open.tag) != (source.rank, source.tag):
            self._interrupted.add(self._open)
            self._last_byte = b"\r" if self._redrawn and _REDRAWN.match(text) else b"\n"
            self._redrawn = False
            self._write(self._last_byte)
        # With the byte before it, the text is split where a line begins, even at its very start.
        lines = (self._last_byte + text).splitlines(keepends=True)
        self._write(source.tag.join(lines)[1:])
        _, newline, unfinished = text.rpartition(b"\n")
        self._open = source if unfinished else None
        self._redrawn = b"\r" in unfinished or (self._redrawn and not newline)
        self._last_byte = text[-1:]
