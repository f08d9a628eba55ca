"""How this rank stands on each ring, and which rings are out of step."""

from collections import Counter
from itertools import chain
from typing import cast

from ringcoll._communicator import Communicator
from ringcoll._health.life import open_rings

# Of one rank on one ring: the ring's size, the calls made (None while some are pending), and
# whether it is open. What every test sends is plain tuples, which pickle several times faster.
Standing = tuple[int, int | None, bool]


def open_communicators() -> list[Communicator]:
    return cast(list[Communicator], list(open_rings.values()))


def standings() -> dict[str, Standing]:
    return {
        ring.name: (ring.size, None if ring.is_busy else ring.monitor.activity().call, ring.is_open)
        for ring in open_communicators()
    }


def out_of_step(everyones: list[dict[str, Standing]], if_busy: bool) -> set[str]:
    """Counts need no comparing: no rank can finish a call that another has not begun."""
    holders = Counter(chain.from_iterable(everyones))
    return {
        name
        for rings in everyones
        for name, (size, calls, is_open) in rings.items()
        if holders[name] < size or not is_open or (if_busy and calls is None)
    }
