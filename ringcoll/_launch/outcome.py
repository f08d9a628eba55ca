"""How the ranks ended, and what that makes of the job."""

import signal
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Failure(NamedTuple):
    rank: int
    status: int

    def __str__(self) -> str:
        how = f"exited with status {self.status}"
        if self.status < 0:
            how = f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"rank {self.rank} failed first: it {how}"


class ExitStatuses:
    """Statuses are negative for a signal."""

    def __init__(self) -> None:
        self.statuses: dict[int, int] = {}  # in the order in which the ranks ended
        self.announced: tuple[int, int] | None = None  # the first failure, if told before its exit
        self.signals: dict[int, set[int]] = defaultdict(set)  # that each rank has had

    def stops_the_others(self, rank: int) -> bool:
        """A rank that has handled a signal may exit with any status: others may still be saving."""
        status = self.statuses[rank]
        return status < 0 or (status > 0 and not self.signals[rank])

    def announce(self, rank: int, status: int) -> None:
        """Ranks that this one brings down may end before it does."""
        if status and not self.announced and not any(self.statuses.values()):
            self.announced = rank, status

    def first_failure(self, received: Sequence[int]) -> Failure | None:
        """`received` are the launcher's own signals."""
        if self.announced:
            return Failure(*self.announced)
        for rank, status in self.statuses.items():
            # Any other SIGTERM is how the job was ended, after the real failure.
            if status and (signal.SIGTERM in received or signal.SIGTERM not in self.signals[rank]):
                return Failure(rank, status)
        return None
