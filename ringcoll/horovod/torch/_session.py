"""Starting and stopping, process sets, and the questions about ranks."""

import atexit
import itertools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import ringcoll as rc
from ringcoll._front import allows_threads, core_of, mpi_comm_of, ring_of_members
from ringcoll.horovod import _timeline as timeline
from ringcoll.horovod.common.exceptions import HorovodInternalError
from ringcoll.horovod.common.process_sets import ProcessSet, global_process_set
from ringcoll.horovod.torch._coordinator import Coordinator
from ringcoll.horovod.torch._requests import Request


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


def _stall_settings() -> dict[str, Any]:
    variables = {
        "warn_after": "HOROVOD_STALL_CHECK_TIME_SECONDS",
        "timeout": "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    }
    if os.environ.get("HOROVOD_STALL_CHECK_DISABLE", "0") not in ("", "0"):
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
    if not isinstance(comm, Sequence):
        return rc.Ring(comm, **_stall_settings())
    members, world = list(comm), mpi_comm_of(None)
    if len(set(members)) < len(members) or not set(members) <= set(range(world.size)):
        raise ValueError(f"{members} is not a list of ranks between 0 and {world.size - 1}")
    if world.rank not in members:
        warnings.warn(f"rank {world.rank} is not among {members}, so it runs alone", stacklevel=3)
        members = [world.rank]
    return ring_of_members(world, members, **_stall_settings())


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Start Horovod on the world, a communicator or a list of ranks. A repeat does nothing.

    `process_sets` is a list of ProcessSet, or "dynamic" to allow `add_process_set`. In a list of
    communicators, the first is Horovod's and the rest are process sets.
    """
    global _session
    if _session:
        return
    dynamic = os.environ.get("HOROVOD_DYNAMIC_PROCESS_SETS", "0") not in ("", "0")
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
        dynamic, process_sets = True, None
    static = [each for each in process_sets or () if each is not global_process_set]
    if isinstance(comm, Sequence) and not comm:
        comm = None
    elif isinstance(comm, Sequence) and hasattr(comm[0], "Get_group"):
        comm, static = comm[0], [*map(ProcessSet, comm[1:]), *static]
    started = Session(_ring_for(comm), dynamic)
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
    timeline.stop()
    if _session:
        _session.close()
        _session = None


@atexit.register
def _wind_down() -> None:
    """The rings are left to ringcoll's own exit handler, which tells the others why."""
    for coordinator in _session.coordinators.values() if _session else ():
        coordinator.closing = True
    timeline.stop(exiting=True)


def _agree_on_change(change: str) -> None:
    if not session().dynamic:
        raise ValueError(
            'to add or remove process sets, call init(process_sets="dynamic") or set '
            "HOROVOD_DYNAMIC_PROCESS_SETS=1"
        )
    request = Request("allgather", [], terms=f": {change}")
    coordinator_of(global_process_set).run(request, "process sets")


def add_process_set(process_set: ProcessSet | Sequence[int]) -> ProcessSet:
    """All ranks call this, members or not."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.mpi_comm is not None:
        raise NotImplementedError("a process set made from a communicator must be passed to init")
    _agree_on_change(f"add {process_set.ranks}")
    session().add(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks call this. False for the global set, and for one that was never added."""
    if process_set is global_process_set or process_set not in session().sets.values():
        return False
    _agree_on_change(f"remove {process_set.ranks}")
    session().remove(process_set)
    process_set.process_set_id = None
    return True


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Rank 0 writes the trace of the ranks that call this. There are no cycles to mark."""
    timeline.start(file_path, session().comm)


def stop_timeline() -> None:
    session()
    timeline.stop()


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
