"""--report: each collective's calls, bytes and time, and which went to MPI."""

import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from time import perf_counter
from typing import Any

from ringcoll.mpi4py._classes import class_for
from ringcoll.mpi4py._originals import CARRIED, by_mpi

_COLLECTIVE = re.compile(
    r"(?i)(i?)(neighbor_)?(?:all|ex)?(?:barrier|bcast|gather|scatter|toall|reduce|scan)\w*"
)
_CALLS, _BYTES, _SECONDS = "calls", "bytes", "seconds"

# By the collective's name and one of those three, or else a reason for going to MPI.
_tally: Counter[tuple[str, str]] = Counter()
_tallying = threading.Lock()
_latest = threading.local()


def start_counting(mpi: Any) -> None:
    for kind in (mpi.Intracomm, mpi.Topocomm):
        for name in filter(_COLLECTIVE.fullmatch, dir(kind)):
            if kind is mpi.Intracomm or not hasattr(mpi.Intracomm, name):
                counted = _counted(mpi, class_for(kind), name)
                setattr(class_for(kind), name, wraps(getattr(kind, name))(counted))
    by_mpi.update({name: partial(_by_mpi, method) for name, method in by_mpi.items()})


def _by_mpi(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    result = method(*args, **kwargs)
    _latest.went_to_mpi = True
    return result


def _counted(mpi: Any, owner: Any, name: str) -> Callable[..., Any]:
    always = None if name in CARRIED else _why_never_carried(name)

    def counted(comm: Any, /, *args: Any, **kwargs: Any) -> Any:
        method, _latest.went_to_mpi = getattr(super(owner, comm), name), False
        start = perf_counter()
        result = method(*args, **kwargs)
        seconds, size, reason = perf_counter() - start, None, always
        if not reason:
            from ringcoll.mpi4py._methods import explain

            size, why = explain(name, comm, *args, **kwargs)
            reason = why if _latest.went_to_mpi else None
        size = _size_of(mpi, name, [*args, *kwargs.values()]) if size is None else size
        counts: dict[str, Any] = {_CALLS: 1, _BYTES: size, _SECONDS: seconds}
        with _tallying:
            _tally.update({(name, key): value for key, value in counts.items()})
            _tally.update([(name, reason)] if reason else [])
        return result

    return counted


def _why_never_carried(name: str) -> str:
    if name.startswith("I") or name.endswith("_init"):
        return "it does not block, and the time is that of starting it"
    return "a datatype for each rank" if name == "Alltoallw" else "MPI lets a rank run ahead"


def _size_of(mpi: Any, name: str, arguments: list[Any]) -> int:
    """Of the first buffer or object."""
    with suppress(Exception):
        first = next(each for each in arguments if each is not mpi.IN_PLACE)
        first = first[0] if isinstance(first, list | tuple) and not name.islower() else first
        if hasattr(first, "nbytes"):
            return int(first.nbytes)
        return len(mpi.pickle.dumps(first)) if name.islower() else memoryview(first).nbytes
    return 0


def print_report(mpi: Any) -> None:
    """All ranks call it."""
    if not (tallies := mpi.Comm.gather(mpi.COMM_WORLD, dict(_tally))):
        return
    total: Counter[tuple[str, str]] = Counter()
    for tally in tallies:
        total.update(tally)
    lines = [
        f"ringcoll: the collectives, summed over {len(tallies)} ranks",
        f"{'':<26}{_CALLS:>12}{_BYTES:>18}{_SECONDS:>12}{'to MPI':>8}",
    ]
    for name in sorted({name for name, _ in total}, key=lambda name: -total[name, _SECONDS]):
        reasons = Counter({key: count for (of, key), count in total.items() if of == name})
        calls, size, seconds = map(reasons.pop, (_CALLS, _BYTES, _SECONDS))
        lines.append(
            f"{name:<26}{calls:>12,}{size:>18,}{seconds:>12.4f}{reasons.total() / calls:>8.0%}"
        )
        lines += [f"{'':<26}{count:>12,}  {reason}" for reason, count in reasons.most_common()]
    print("\n".join(lines), file=sys.stderr, flush=True)
