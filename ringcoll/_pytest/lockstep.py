"""Where the ranks wait for each other, and bring their rings back in step."""

import os
from collections import defaultdict
from typing import NamedTuple

import pytest

from ringcoll._health.harness import harnesses
from ringcoll._pytest.exchange import Exchange, Status
from ringcoll._pytest.rings import open_communicators, out_of_step, standings
from ringcoll._ring import reset_ring, rings_made, start_afresh
from ringcoll._transport.mpi import departures


class End(NamedTuple):
    """The details of a rank's last statuses."""

    exit_status: int
    warnings: list[tuple[str, str, int, str]]  # each one's text, file, line and test


class Lockstep:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        harnesses.append(exchange)
        departures.before_leaving.append(self._leave)
        os.register_at_fork(after_in_child=self._disown)

    def trade(
        self, reason: str, in_trouble: bool = False, details: object = None, is_last: bool = False
    ) -> list[Status]:
        """A rank that runs no more tests ends the session for all, and waits until they say so."""
        exchange = self._exchange
        while True:
            statuses = exchange.trade(Status(reason, in_trouble, standings(), details, is_last))
            ended = [rank for rank, status in enumerate(statuses) if status.is_last]
            if is_last and len(ended) < exchange.ranks:
                continue
            if ended and not is_last:
                first = statuses[ended[0]]
                code = first.details.exit_status if isinstance(first.details, End) else None
                pytest.exit(f"rank {ended[0]} {first.reason}", code)
            if exchange.interrupt and not is_last:
                raise exchange.interrupt
            return statuses

    def restore(self, statuses: list[Status], after_failure: bool) -> None:
        """All ranks call it, after the trade that gave `statuses`."""
        everyones = [status.rings for status in statuses]
        if after_failure or out_of_step(everyones, if_busy=True):
            self._exchange.hold()
            for ring in open_communicators():
                # Its pending calls soon finish, or fail for want of a rank that has none. Calls
                # that are pending on all may be meant to outlive a test that passes.
                if any(
                    rings[ring.name][1] is not None for rings in everyones if ring.name in rings
                ):
                    ring.drain()
            cause = next((status for status in statuses if status.in_trouble), statuses[0])
            reason = f"has heard that rank {statuses.index(cause)} {cause.reason}"
            self._reset_rings(reason, after_failure, cause.is_last)
        else:
            self._exchange.next_epoch()
            start_afresh(())

    def close(self) -> None:
        self._exchange.close()
        harnesses.clear()

    def _reset_rings(self, reason: str, after_failure: bool, is_last: bool) -> None:
        current = open_communicators()
        made = {key: ring for key, ring in rings_made().items() if ring._communicator in current}
        own = {key: ring._communicator.name for key, ring in made.items()}
        statuses = self.trade(reason, after_failure, own, is_last)
        self._exchange.next_epoch()
        stale = out_of_step([status.rings for status in statuses], if_busy=after_failure)
        start_afresh(stale)
        names = defaultdict(list)
        for status in statuses:
            for key, name in (status.details or {}).items():
                names[key].append(name)
        for key, ring in sorted(made.items()):
            # A front end has more to get out of step than its calls, such as torch's messages.
            is_due = stale.intersection(names[key]) or (after_failure and ring._followers)
            if is_due and len(names[key]) == ring._communicator.size:
                reset_ring(ring)

    def _leave(self, reason: str) -> None:
        """MPI is about to be finalized."""
        if self._exchange.is_open:
            self.trade(reason, True, is_last=True)
            self.close()

    def _disown(self) -> None:
        """In a forked child, where the lock may be held for good."""
        self._exchange.is_open = False
        harnesses.clear()
