"""Horovod's timeline: ringcoll's trace, with a track for each of Horovod's names as well."""

from __future__ import annotations

import time
from functools import cache
from typing import TYPE_CHECKING

from ringcoll._front import allows_threads, load_mpi, recorder
from ringcoll.horovod._gathering import Receiver, Sender

if TYPE_CHECKING:
    from mpi4py import MPI

_sink: Receiver | Sender | None = None


def start(path: str, comm: MPI.Intracomm) -> None:
    """It waits for no other rank, since a program may call it on rank 0 alone."""
    global _sink
    stop()
    threads = allows_threads()  # the records travel in a thread of their own
    if comm.Get_rank() == 0 or threads:
        _stop_at_finalize()
        _sink = Sender(comm) if comm.Get_rank() else Receiver(comm if threads else None, path)
        recorder.add(_sink)


def stop(exiting: bool = False) -> None:
    global _sink
    sink, _sink = _sink, None
    if sink:
        recorder.remove(sink)
        sink.close(exiting)


def record(track: str, kind: str, made: float, began: float, fused: int) -> None:
    """A call that has just finished."""
    recorder.span(track, f"NEGOTIATE_{kind.upper()}", made, began, fused=fused)
    recorder.span(track, kind.upper(), began, time.monotonic(), fused=fused)


@cache
def _stop_at_finalize() -> None:
    """MPI_Finalize begins by deleting the attributes of COMM_SELF, while MPI still works."""
    mpi = load_mpi()  # a key of its own, since COMM_SELF may have a ring attached
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: stop()), None)
