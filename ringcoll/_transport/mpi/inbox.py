"""Receives whose message may have any size.

Open MPI writes past the end of a buffer that is too small, so a buffer is made only once a probe
has shown the size. Every wait on every ring does the probing, as does the progress thread of a
ring with unfinished messages, or a sender could be left waiting.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ringcoll._runtime.lock import Lock
from ringcoll._transport.mpi.library import load_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

# Held while a message is matched or tested. A ring that stops passes through it, in
# `cancel_receives`, so from then on no thread is inside MPI for the sake of that ring's messages.
lock = Lock()
_unmatched: list[Receive] = []


class Receive:
    """Looks like an MPI request. A `source` of None stands for any rank, until one has sent."""

    def __init__(self, comm: MPI.Intracomm, source: int | None, tag: int) -> None:
        self.comm, self.source, self.tag = comm, source, tag
        self.message = np.empty(0, np.uint8)
        self.request: MPI.Request | None = None
        with lock:
            _unmatched.append(self)

    def Test(self) -> bool:
        return self.request is not None and self.request.Test()


def cancel_receives(comm: MPI.Intracomm) -> None:
    with lock:
        _unmatched[:] = [each for each in _unmatched if each.comm is not comm]


def match_receives() -> None:
    if not _unmatched:
        return
    mpi = load_mpi()
    status = mpi.Status()
    with lock:
        for comm, source, tag in [(each.comm, each.source, each.tag) for each in _unmatched]:
            if message := comm.Improbe(mpi.ANY_SOURCE if source is None else source, tag, status):
                sender = status.Get_source()
                # It may have arrived just after the probe for an earlier receive.
                first = next(
                    each
                    for each in _unmatched
                    if each.comm is comm and each.tag == tag and each.source in (None, sender)
                )
                _unmatched.remove(first)
                first.source, first.message = sender, np.empty(status.Get_count(), np.uint8)
                first.request = message.Irecv(first.message)
