"""--report: each collective's calls, bytes and time, and which went to MPI."""

import re
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from time import perf_counter, sleep
from typing import Any

from ringcoll._settings import settings_before_a_ring
from ringcoll.mpi4py._classes import class_for
from ringcoll.mpi4py._originals import CARRIED, by_mpi

_COLLECTIVE = re.compile(
    r"(?i)(i?)(neighbor_)?(?:all|ex)?(?:barrier|bcast|gather|scatter|toall|reduce|scan)\w*"
)
_CALLS, _BYTES, _SECONDS = "calls", "bytes", "seconds"

# By the collective's name, and then by one of those three, or else by a reason for going to MPI.
_tally: defaultdict[str, Counter[str]] = defaultdict(Counter)
_tallying = threading.Lock()
_latest = threading.local()


def _collectives(mpi: Any) -> list[tuple[type, str]]:
    """Each with the class that brings it."""
    kinds = {name: kind for kind in (mpi.Topocomm, mpi.Intracomm) for name in dir(kind)}
    return [(kind, name) for name, kind in kinds.items() if _COLLECTIVE.fullmatch(name)]


def start_counting(mpi: Any) -> None:
    for kind, name in _collectives(mpi):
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
        method = getattr(super(owner, comm), name)
        if name not in vars(owner):  # the program has kept it until after the report
            return method(*args, **kwargs)
        _latest.went_to_mpi, start = False, perf_counter()
        result = method(*args, **kwargs)
        seconds, size, reason = perf_counter() - start, None, always
        if not reason:
            from ringcoll.mpi4py._methods import explain

            size, why = explain(name, comm, *args, **kwargs)
            reason = why if _latest.went_to_mpi else None
        size = _size_of(mpi, name, args, kwargs) if size is None else size
        counts: dict[str, Any] = {_CALLS: 1, _BYTES: size, _SECONDS: seconds}
        with _tallying:
            _tally[name].update(counts | ({reason: 1} if reason else {}))
        return result

    return counted


def _why_never_carried(name: str) -> str:
    if name.startswith("I") or name.endswith("_init"):
        return "it does not block, and the time is that of starting it"
    return "a datatype for each rank" if name == "Alltoallw" else "MPI lets a rank run ahead"


def _size_of(mpi: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Of the object, or of the first buffer that has any memory."""
    keys = "sendobj", "obj", "sendbuf", "buf", "recvbuf"
    for each in (*args[:2], *(kwargs[key] for key in keys if key in kwargs)):
        with suppress(Exception):
            if name.islower():
                return int(getattr(each, "nbytes", 0)) or len(mpi.pickle.dumps(each))
            buffer = each[0] if isinstance(each, list | tuple) else each
            if buffer is not mpi.IN_PLACE:
                return int(getattr(buffer, "nbytes", 0)) or memoryview(buffer).nbytes
    return 0


def _wait_for_all(world: Any) -> None:
    request, start = world.Ibarrier(), perf_counter()
    seconds: float | None = settings_before_a_ring().warn_after
    while not request.Test():
        sleep(0.002)
        if seconds and perf_counter() - start > seconds:
            waits = f"has ended {seconds:g} s ago, and --report holds it until all ranks have"
            print(f"ringcoll: rank {world.rank} {waits}", file=sys.stderr, flush=True)
            seconds = None


def stop_counting(mpi: Any) -> None:
    for kind, name in _collectives(mpi):
        delattr(class_for(kind), name)


def print_report(world: Any) -> None:
    """All ranks call it."""
    _wait_for_all(world)
    # Plain types, for a program that has given mpi4py another serializer.
    if not (tallies := world.gather({name: dict(counts) for name, counts in _tally.items()})):
        return
    total: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for tally in tallies:
        for name, counts in tally.items():
            total[name].update(counts)
    lines = [
        f"ringcoll: the collectives, summed over {len(tallies)} ranks",
        f"{'':<26}{_CALLS:>12}{_BYTES:>18}{_SECONDS:>12}{'to MPI':>8}",
    ]
    for name, reasons in sorted(total.items(), key=lambda item: -item[1][_SECONDS]):
        calls, size, seconds = map(reasons.pop, (_CALLS, _BYTES, _SECONDS))
        lines.append(
            f"{name:<26}{calls:>12,}{size:>18,}{seconds:>12.4f}{reasons.total() / calls:>8.0%}"
        )
        lines += [f"{'':<26}{count:>12,}  {reason}" for reason, count in reasons.most_common()]
    print("\n".join(lines), file=sys.stderr, flush=True)
