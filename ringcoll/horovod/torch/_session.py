"""Starting and stopping, process sets, and the questions about ranks."""

import atexit
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ringcoll as rc
from ringcoll._front import (
    allows_threads,
    core_of,
    meet_in_world,
    mpi_comm_of,
    ring_of_members,
    start_stream,
    stop_stream,
    summarize,
)
from ringcoll.horovod.common.exceptions import HorovodInternalError
from ringcoll.horovod.common.process_sets import ProcessSet, global_process_set
from ringcoll.horovod.torch._coordinator import Coordinator
from ringcoll.horovod.torch._requests import Internal, Request


class Session:
    def __init__(self, ring: rc.Ring, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.rank, self.size = rc.rank(ring), rc.size(ring)
        local_ranks = core_of(ring).topology.neighbours
        self.local_rank, self.local_size = local_ranks.index(self.rank), len(local_ranks)
        places = rc.all_gather([[self.local_rank, self.local_size]], comm=ring, name="init")
        across = [rank for rank in range(self.size) if places[rank, 0] == self.local_rank]
        self.cross_rank, self.cross_size = across.index(self.rank), len(across)
        self.homogeneous = bool((places[:, 1] == self.local_size).all())
        # For making process sets and for the timeline, which the ring's own may be too busy for.
        self.comm = mpi_comm_of(ring).Dup()
        self.sets = {0: global_process_set}
        self.coordinators = {global_process_set: Coordinator(ring)}
        global_process_set.ranks = list(range(self.size))
        global_process_set._own_rank = self.rank

    def add(self, process_set: ProcessSet) -> None:
        """The ranks have agreed on `process_set.ranks`."""
        ranks = process_set.ranks or []
        if not ranks or len(set(ranks)) < len(ranks) or not 0 <= ranks[0] <= ranks[-1] < self.size:
            raise ValueError(f"{ranks} is not a set of ranks between 0 and {self.size - 1}")
        if any(other.ranks == ranks for other in self.sets.values()):
            raise ValueError(f"there is already a process set of ranks {ranks}")
        if self.rank in ranks:
            ring = ring_of_members(self.comm, ranks, **_stall_settings())
            self.coordinators[process_set] = Coordinator(ring)
        process_set.process_set_id = next(n for n in itertools.count() if n not in self.sets)
        process_set._own_rank = self.rank
        self.sets[process_set.process_set_id] = process_set

    def add_static(self, process_sets: list[ProcessSet]) -> None:
        """A set given as a communicator stands for one set per distinct communicator."""
        for process_set in process_sets:
            comm = process_set.mpi_comm
            own = process_set.ranks if comm is None else self._members_of(comm)
            everyones = self.comm.allgather(own)
            if comm is None and any(ranks != own for ranks in everyones):
                raise ValueError(f"the ranks passed different process sets to init: {everyones}")
            for ranks in sorted({tuple(ranks) for ranks in everyones if ranks or comm is None}):
                named = (
                    process_set if list(ranks) == own or not (own or process_set.ranks) else None
                )
                named = named or ProcessSet(ranks)
                named.ranks = list(ranks)
                self.add(named)

    def remove(self, process_set: ProcessSet) -> None:
        if coordinator := self.coordinators.pop(process_set, None):
            coordinator.close()
        del self.sets[process_set.process_set_id or 0]
        process_set._own_rank = None

    def close(self) -> None:
        for process_set in reversed(list(self.sets.values())):
            self.remove(process_set)
        self.comm.free()

    def _members_of(self, comm: Any) -> list[int]:
        if not comm:
            return []
        return sorted(comm.Get_group().Translate_ranks(None, self.comm.Get_group()))


_NOT_STARTED = "Horovod has not been initialized: call hvd.init() first"
_session: Session | None = None


def session() -> Session:
    if _session is None:
        raise ValueError(_NOT_STARTED)
    return _session


def coordinator_of(process_set: ProcessSet) -> Coordinator:
    if _session is None:
        raise HorovodInternalError(_NOT_STARTED)
    if coordinator := _session.coordinators.get(process_set):
        return coordinator
    if process_set not in _session.sets.values():
        raise ValueError(f"{process_set} has not been added, by init or add_process_set")
    raise ValueError(f"rank {session().rank} is not in {process_set}")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def _stall_settings() -> dict[str, Any]:
    variables = {
        "warn_after": "HOROVOD_STALL_CHECK_TIME_SECONDS",
        "timeout": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    }
    if _is_on("HOROVOD_STALL_CHECK_DISABLE"):
        return dict.fromkeys(variables, 0)
    settings = {}
    for setting, variable in variables.items():
        if text := os.environ.get(variable):
            try:
                settings[setting] = float(text)
            except ValueError:
                raise ValueError(f"{variable} must be a number of seconds, not {text!r}") from None
    return settings


def _ring_for(comm: Any) -> rc.Ring:
    settings = {}
    with suppress(ValueError):  # which is raised once there is a ring to tell the others
        settings = _stall_settings()
    if not isinstance(comm, Sequence):
        return rc.Ring(mpi_comm_of(comm), **settings)
    members, world = list(comm), mpi_comm_of(None)
    if len(set(members)) < len(members) or not set(members) <= set(range(world.size)):
        raise ValueError(f"{members} is not a list of ranks between 0 and {world.size - 1}")
    if world.rank not in members:
        warnings.warn(f"rank {world.rank} is not among {members}, so it runs alone", stacklevel=3)
        members = [world.rank]
    meet_in_world(list(map(int, members)), "hvd.init", **settings)
    return ring_of_members(world, members, **settings)


def _static_sets(process_sets: Any, comms: Sequence[Any]) -> list[ProcessSet]:
    _stall_settings()
    if isinstance(process_sets, str) and process_sets.lower() == "dynamic":
        process_sets = None
    given = [*map(ProcessSet, comms), *(process_sets or ())]
    if not all(isinstance(each, ProcessSet) for each in given):
        raise ValueError(f'process_sets must be ProcessSets or "dynamic", not {process_sets!r}')
    return [each for each in given if each is not global_process_set]


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Start Horovod on the world, a communicator or a list of ranks. A repeat does nothing.

    `process_sets` is a list of ProcessSet, or "dynamic" to allow `add_process_set`. In a list of
    communicators, the first is Horovod's and the rest are process sets.
    """
    global _session
    if _session:
        return
    others = []
    if isinstance(comm, Sequence) and (not comm or hasattr(comm[0], "Get_group")):
        comm, *others = comm or [None]
    core = core_of(ring := _ring_for(comm))
    static = core.perform("init", _static_sets, process_sets, others)
    core.share(None, f"init with {len(static)} process sets")
    started = Session(ring, isinstance(process_sets, str) or _is_on("HOROVOD_DYNAMIC_PROCESS_SETS"))
    try:
        started.add_static(static)
    except ValueError:
        started.close()
        raise
    _session = started
    if (path := os.environ.get("HOROVOD_TIMELINE", "")) not in ("", "DYNAMIC"):
        start_timeline(path)


def shutdown() -> None:
    global _session
    stop_stream()
    if _session:
        _session.close()
        _session = None


@atexit.register
def _wind_down() -> None:
    """The rings are left to ringcoll's own exit handler, which tells the others why."""
    for coordinator in _session.coordinators.values() if _session else ():
        coordinator.closing = True
    stop_stream(exiting=True)


def _agree_on_change(describe: Callable[[], str]) -> None:
    coordinator, name = coordinator_of(global_process_set), Internal("process sets")
    try:
        request = Request("allgather", [], terms=describe())
        if not session().dynamic:
            raise ValueError(
                'to add or remove process sets, call init(process_sets="dynamic") or set '
                "HOROVOD_DYNAMIC_PROCESS_SETS=1"
            )
    except Exception as error:
        coordinator.submit(Request("allgather", [], error=summarize(error)), name)
        raise
    coordinator.run(request, name)


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """All ranks call this, members or not."""
    started, added = session(), list[ProcessSet]()

    def describe() -> str:
        added.append(
            process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
        )
        if added[0].mpi_comm is not None:
            raise NotImplementedError("a process set of a communicator must be passed to init")
        return f"add {added[0].ranks}"

    _agree_on_change(describe)
    started.add(added[0])
    return added[0]


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks call this. False for the global set, and for one that was never added."""
    if process_set is global_process_set or process_set not in session().sets.values():
        return False
    _agree_on_change(lambda: f"remove {process_set.ranks}")
    session().remove(process_set)
    process_set.process_set_id = None
    return True


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Rank 0 writes the trace of the ranks that call this. There are no cycles to mark."""
    start_stream(file_path, session().comm)


def stop_timeline() -> None:
    session()
    stop_stream()


def is_initialized() -> bool:
    return _session is not None


def rank() -> int:
    return session().rank


def size() -> int:
    return session().size


def local_rank() -> int:
    return session().local_rank


def local_size() -> int:
    return session().local_size


def cross_rank() -> int:
    """This rank's number among those with the same local rank."""
    return session().cross_rank


def cross_size() -> int:
    return session().cross_size


def is_homogeneous() -> bool:
    """Whether every host has as many ranks."""
    return session().homogeneous


def mpi_threads_supported() -> bool:
    session()
    return allows_threads()
