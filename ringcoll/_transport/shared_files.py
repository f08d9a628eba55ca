"""Gives the ranks of each host one piece of shared memory, or finds out together why not.

It is an anonymous file (memfd) that the others open through /proc. It has no name for another user
to find or for a crash to leave behind, and the size of /dev/shm does not limit it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ringcoll._errors import RingError
from ringcoll._extension import NO_EXTENSION, native
from ringcoll._runtime.memory import check_room

# Gives every rank's value.
Share = Callable[[object], list[Any]]


class Unavailable(RingError):
    """All ranks have found that the system lacks something, and are still in step."""


def map_together(
    share: Share, rank: int, owner: int, size: int, own: range | None
) -> native.Mapping:
    """All ranks get their host's memory, or all raise Unavailable.

    `owner` makes this host's file. Each rank allocates its `own` bytes, which puts them near its
    core, and turns a shortage into an error here, where later it would end the process. With None,
    each page is allocated when it is first used, as private memory is.
    """
    with ExitStack() as files:
        address: tuple[str, int, int] | str | None = None
        if not native:
            address = NO_EXTENSION
        elif rank == owner:
            try:
                if own is not None:
                    check_room(size)
                address = _create(files, size)
            except OSError as error:
                address = describe("shared memory could not be allocated", error)
        path, *identity = raise_failures(share(address))[owner]

        failure, doing = None, f"rank {owner}'s shared memory could not be opened"
        try:
            # In another PID namespace the path would lead somewhere else.
            status = os.stat(path)
            if [status.st_dev, status.st_ino] != identity:
                raise FileNotFoundError(f"{path} is another file")
            file = os.open(path, os.O_RDWR)
            files.callback(os.close, file)
            doing = "shared memory could not be allocated"
            if own:
                os.posix_fallocate(file, own.start, len(own))
            mapping = native.Mapping(file, size)
        except OSError as error:
            failure = describe(doing, error)
        raise_failures(share(failure))  # the owner keeps the file open until all have answered
        return mapping


def describe(failure: str, error: OSError) -> str:
    if isinstance(error, TimeoutError):  # not the system's, but a signal handler's
        raise error
    return f"{failure} ({error})"


def raise_failures(answers: list[Any]) -> list[Any]:
    """An answer that is a string says what went wrong."""
    if ranks := [rank for rank, answer in enumerate(answers) if isinstance(answer, str)]:
        raise Unavailable(f"on rank {ranks[0]}, {answers[ranks[0]]}", ranks)
    return answers


def _create(files: ExitStack, size: int) -> tuple[str, int, int]:
    file = native.anonymous_file("ringcoll")
    files.callback(os.close, file)
    os.fchmod(file, 0o600)
    os.ftruncate(file, size)
    status = os.fstat(file)
    return f"/proc/{os.getpid()}/fd/{file}", status.st_dev, status.st_ino
