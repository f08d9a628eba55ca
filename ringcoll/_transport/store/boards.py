"""Where ranks that know nothing of each other leave lines of text: a folder, or a store."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol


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


def board_in(store: Path | Any, topic: str) -> Board:
    return (_Folder if isinstance(store, Path) else _Key)(store, f"ringcoll.{topic}.")


class _Folder:
    """A line is the name of an empty file, so nobody can see half of it."""

    def __init__(self, folder: Path, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix

    def add(self, line: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (self._folder / (self._prefix + line)).touch(0o600, exist_ok=False)

    def lines(self) -> list[str]:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        return [name[len(self._prefix) :] for name in names if name.startswith(self._prefix)]

    def remove(self, lines: Collection[str]) -> None:
        for line in lines:
            with suppress(FileNotFoundError, PermissionError):  # gone, or another user's
                (self._folder / (self._prefix + line)).unlink()


class _Key:
    """All lines are one key's value."""

    def __init__(self, store: Any, key: str) -> None:
        self._store, self._key = store, key

    def add(self, line: str) -> None:
        self._store.append(self._key, f"\n{line}\n")

    def lines(self) -> list[str]:
        return self._value().decode("ascii", "replace").split()

    def remove(self, lines: Collection[str]) -> None:
        unwanted, value = {line.encode() for line in lines}, self._value()
        while unwanted.intersection(present := value.split()):
            rest = b"\n".join(line for line in present if line not in unwanted)
            value = self._store.compare_set(self._key, value, rest)

    def _value(self) -> bytes:
        """`get` would wait for a key that is missing."""
        return bytes(self._store.compare_set(self._key, "", ""))
