"""A ring's private communicator, and the one place that waits on it."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ringcoll._errors import RingError
from ringcoll._link.library import load_mpi
from ringcoll._settings import Settings

if TYPE_CHECKING:
    from mpi4py import MPI

_SPINS = range(50)


class Watch:
    def __init__(self, parent: MPI.Intracomm, settings: Settings) -> None:
        self.settings = settings
        self.comm = parent.Dup()
        self.comm.Set_errhandler(load_mpi().ERRORS_RETURN)
        self._refusal: str | None = None

    def wait(self, request: MPI.Request, peer: int) -> None:
        for _ in _SPINS:
            if request.Test():
                return
        while not request.Test():
            os.sched_yield()

    def check_usable(self) -> None:
        if self._refusal:
            raise RingError(self._refusal)

    def abandon(self, error: BaseException) -> None:
        self._refusal = f"this ring was broken in mid-transfer by {error!r}"

    def close(self) -> None:
        self._refusal = "this ring has been closed"
        self.comm.free()
