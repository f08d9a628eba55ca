"""Where ranks that know nothing of each other leave lines of text: a folder, or a store."""

import os
from _thread import start_new_thread
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from ringcoll._errors import RingError, RingTimeoutError, log, summarize
from ringcoll._runtime.clock import awake_seconds
from ringcoll._settings import Settings

_NAME = "ringcoll."  # a store's key, and the start of a file's name


class Board(Protocol):
    """Anybody may have written its lines, at any time."""

    def add(self, line: str) -> None: ...
    def lines(self) -> list[str]: ...
    def remove(self, lines: Collection[str]) -> None: ...


def read_store(store: object) -> Path | Any:
    """A folder's absolute path, or the object."""
    if isinstance(store, str | bytes | os.PathLike):
        if not (path := os.fsdecode(store)) or "://" in path:
            raise ValueError(f"store must be a folder's path, not {path!r}")
        return Path(path).absolute()
    if not all(callable(getattr(store, name, None)) for name in ("append", "compare_set")):
        raise TypeError(
            "store must be a folder's path, or have the methods `append` and `compare_set` of "
            f"torch's Store, but it is {type(store).__name__}"
        )
    return store


def board_in(store: Path | Any, settings: Settings) -> Board:
    return _Folder(store) if isinstance(store, Path) else _Key(store, settings)


class _Folder:
    """A line is the name of an empty file, so nobody can see half of it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def add(self, line: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (self._folder / (_NAME + line)).touch(0o600, exist_ok=False)

    def lines(self) -> list[str]:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        return [name[len(_NAME) :] for name in names if name.startswith(_NAME)]

    def remove(self, lines: Collection[str]) -> None:
        for line in lines:
            with suppress(FileNotFoundError, PermissionError):  # gone, or another user's
                (self._folder / (_NAME + line)).unlink()


class _Key:
    """All lines are one key's value."""

    def __init__(self, store: Any, settings: Settings) -> None:
        self._store, self._settings, self._is_stuck = store, settings, False

    def add(self, line: str) -> None:
        self._ask(self._store.append, f"\n{line}\n")

    def lines(self) -> list[str]:
        return self._swap(b"", b"").decode("ascii", "replace").split()

    def remove(self, lines: Collection[str]) -> None:
        unwanted, value = {line.encode() for line in lines}, self._swap(b"", b"")
        while unwanted.intersection(present := value.split()):
            value = self._swap(value, b"\n".join(line for line in present if line not in unwanted))

    def _swap(self, expected: bytes, desired: bytes) -> bytes:
        """It serves to read as well: `get` would wait for a key that is missing."""
        return bytes(self._ask(self._store.compare_set, expected, desired))

    def _ask(self, method: Callable[..., Any], *values: object) -> Any:
        """In a thread: if its server is stopped, torch's store heeds no deadline and no Ctrl-C."""
        answers: SimpleQueue[Any] = SimpleQueue()

        def ask() -> None:
            try:
                answers.put(method(_NAME, *values))
            except Exception as error:
                answers.put(error)

        if self._is_stuck:
            raise RingError("the store has yet to answer")
        self._is_stuck = True
        start_new_thread(ask, ())
        answer, self._is_stuck = self._wait(answers), False
        if isinstance(answer, Exception):
            cause = summarize(answer).partition("\n")[0]
            raise RingError(f"the store failed, as when its server has ended: {cause}") from answer
        return answer

    def _wait(self, answers: SimpleQueue[Any]) -> Any:
        start, (timeout, warn_after, *_) = awake_seconds(), self._settings
        while (waited := awake_seconds() - start) < timeout:
            with suppress(Empty):
                return answers.get(timeout=0.05)
            if waited > warn_after:
                log.warning("ringcoll: the store has not answered for %g s", warn_after)
                warn_after = timeout
        raise RingTimeoutError(f"the store has not answered for {timeout:g} s")
