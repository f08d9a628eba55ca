"""Brings the rings back in step, while no rank runs a test."""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import chain
from typing import cast

from ringcoll._communicator import Communicator
from ringcoll._health.life import open_rings
from ringcoll._pytest.exchange import Standing, Status
from ringcoll._ring import reset_ring, rings_made, start_afresh


def open_communicators() -> list[Communicator]:
    return cast(list[Communicator], list(open_rings.values()))


def standings() -> dict[str, Standing]:
    return {
        ring.name: (ring.size, None if ring.is_busy else ring.monitor.activity().call, ring.is_open)
        for ring in open_communicators()
    }


def out_of_step(statuses: Iterable[Status], after_failure: bool = False) -> set[str]:
    """Calls that are pending on all ranks may be meant to outlive a test that passes."""
    counts = Counter(chain.from_iterable(status.rings.items() for status in statuses))
    return {
        name
        for (name, (size, calls, is_open)), ranks in counts.items()
        if ranks < size or not is_open or (after_failure and calls is None)
    }


def restore(statuses: list[Status], after_failure: bool, trade: Callable[[], list[Status]]) -> None:
    """Reset those that are out of step. All ranks call it, with the same `statuses`."""
    for core in open_communicators():
        # Its pending calls soon finish, or fail for want of a rank that has none.
        if any(s.rings[core.name][1] is not None for s in statuses if core.name in s.rings):
            core.drain()
    made = rings_made()  # held, so that none that this rank names is collected meanwhile
    statuses = trade()
    names = out_of_step(statuses, after_failure)
    start_afresh(names)
    holders = Counter(chain.from_iterable(status.rings for status in statuses))
    for name, ring in sorted(made.items()):
        # A front end has more to get out of step than its calls, such as torch's messages.
        is_due = name in names or (after_failure and ring._followers)
        if is_due and holders[name] == ring._communicator.size:
            reset_ring(ring)
