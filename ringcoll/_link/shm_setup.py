"""Gives the ranks of each host one piece of shared memory, or finds out together why not.

It is an anonymous file (memfd) that the others open through /proc. It has no name for another user
to find or for a crash to leave behind, and the size of /dev/shm does not limit it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from ringcoll._errors import RingError
from ringcoll._kernels.extension import native
from ringcoll._link.meeting import Meeting

if TYPE_CHECKING:
    from ringcoll._native import SharedMemory


def share_memory(
    meeting: Meeting,
    local_ranks: list[int],
    sizes: tuple[int, int],
    attach: Callable[[int], SharedMemory],
) -> SharedMemory | RingError:
    """All ranks get their host's memory, or all get the same error.

    `sizes` are the payload's and the segment's, and `attach` maps an open file.
    """
    with ExitStack() as files:
        address: tuple[str, int, int] | str | None = None
        if not native:
            address = "the C extension is not installed"
        elif not hasattr(os, "memfd_create"):
            address = "this system has no memfd_create"
        elif meeting.rank == local_ranks[0]:
            try:
                address = _create(files, native.share_bytes(*sizes) * len(local_ranks))
            except OSError as error:
                address = f"shared memory could not be allocated ({error})"
        addresses = meeting.share(address)
        if refusal := _first_failure(addresses):
            return refusal

        path, *identity = addresses[local_ranks[0]]
        memory, failure = None, None
        try:
            # In another PID namespace the path would lead somewhere else.
            status = os.stat(path)
            if [status.st_dev, status.st_ino] != identity:
                raise FileNotFoundError(f"{path} is another file")
            file = os.open(path, os.O_RDWR)
            files.callback(os.close, file)
            memory = attach(file)
        except OSError as error:
            failure = f"rank {local_ranks[0]}'s shared memory could not be opened ({error})"
        # The owner keeps the file open until all have answered.
        if refusal := _first_failure(meeting.share(failure)):
            return refusal
        assert memory
        return memory


def _create(files: ExitStack, size: int) -> tuple[str, int, int]:
    file = os.memfd_create("ringcoll")
    files.callback(os.close, file)
    os.fchmod(file, 0o600)
    # Allocating now turns a shortage into an error here, not a SIGBUS later.
    os.posix_fallocate(file, 0, size)
    status = os.fstat(file)
    return f"/proc/{os.getpid()}/fd/{file}", status.st_dev, status.st_ino


def _first_failure(answers: list[object]) -> RingError | None:
    ranks = [rank for rank, answer in enumerate(answers) if isinstance(answer, str)]
    return RingError(f"on rank {ranks[0]}, {answers[ranks[0]]}", ranks) if ranks else None
