"""Subsets of the ranks that run collectives among themselves."""

import operator
from typing import Any


class ProcessSet:
    """Pass it to `init(process_sets=[...])` or `add_process_set` before using it."""

    def __init__(self, ranks_or_comm: Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        self._own_rank: int | None = None  # this process's, among all of Horovod's
        if hasattr(ranks_or_comm, "Get_group"):
            self.mpi_comm = ranks_or_comm
            return
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError("a ProcessSet takes a list of ranks or an MPI communicator") from None

    def size(self) -> int | None:
        return len(self.ranks or ()) if self._is_added() else None

    def included(self) -> bool | None:
        global_process_set._is_added()  # which raises before init
        return self._own_rank in (self.ranks or ()) if self._is_added() else None

    def rank(self) -> int | None:
        """This process's number within the set."""
        if not self._is_added():
            return None
        if not self.ranks or self._own_rank not in self.ranks:
            raise ValueError(f"rank {self._own_rank} is not in {self}")
        return self.ranks.index(self._own_rank)

    def _is_added(self) -> bool:
        if self.process_set_id is not None and self._own_rank is None:
            raise ValueError("Horovod has not been initialized: call hvd.init() first")
        return self.process_set_id is not None

    def __str__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
