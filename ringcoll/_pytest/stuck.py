"""A rank in one of MPI's own calls cannot be freed. The lowest rank that waits for it says so."""

import math
from collections import defaultdict
from collections.abc import Callable

from ringcoll._errors import name_ranks
from ringcoll._pytest.exchange import Exchange
from ringcoll._runtime.clock import awake_seconds
from ringcoll._settings import Settings

_AFTER_FAILURE_SECONDS = 10.0
_STILL_SECONDS = 3.0  # in the same call, to count as stuck
_ASK_SECONDS = 0.25


class Watch:
    """Without a failure, the rings' `warn_after` and `timeout` apply."""

    time_limit = math.inf  # what the test had left of it when this rank began to wait

    def __init__(
        self,
        exchange: Exchange,
        settings: Settings,
        say: Callable[[str], None],
        end_job: Callable[[str], None],
    ) -> None:
        self._exchange, self._settings, self._say, self._end_job = exchange, settings, say, end_job
        self._next_ask = self._said_for = 0.0

    def __call__(self) -> None:
        exchange, now = self._exchange, awake_seconds()
        arrived, absent = exchange.arrived, exchange.absent(None)
        if now < self._next_ask or min(arrived) != exchange.rank or not absent:
            return
        self._next_ask = now + _ASK_SECONDS
        causes = [(at, f"rank {r} {s.reason}") for r, (s, at) in arrived.items() if s.in_trouble]
        own, since = arrived[exchange.rank]
        if exchange.interrupt:
            causes.append((since, f"rank {exchange.rank} began a wait that was interrupted"))
        if now > since + self.time_limit:
            causes.append((since + self.time_limit, "the test's time limit ran out"))
        if causes:
            (since, cause), warn_after, timeout = min(causes), *[_AFTER_FAILURE_SECONDS] * 2
        else:
            cause, (timeout, warn_after, *_) = f"rank {exchange.rank} {own.reason}", self._settings
        waited = now - since
        if waited > min(warn_after, timeout) - 2 * _STILL_SECONDS:
            exchange.ask_places(absent)
        places = exchange.places()
        still = [
            at for r, (at, seconds) in places.items() if r in absent and seconds > _STILL_SECONDS
        ]
        # One that still computes may yet send what the others wait for.
        all_wait = sum(place.in_mpi or place.in_ringcoll for place in still) == len(absent)
        if waited > timeout and all_wait and any(place.in_mpi for place in still):
            where = self._describe(absent, "stuck in one of MPI's own calls")
            self._end_job(f"ringcoll: ending the job, {waited:.0f} s after {cause}\n{where}")
        elif waited > warn_after and self._said_for != since:
            self._said_for = since
            where = self._describe(absent, "in one of MPI's own calls")
            self._say(f"ringcoll: still waiting, {waited:.0f} s after {cause}\n{where}")

    def _describe(self, absent: list[int], in_mpi: str) -> str:
        groups, places = defaultdict(list), self._exchange.places()
        for rank in absent:
            if rank in places:
                place = places[rank][0]
                what = in_mpi if place.in_mpi else "waiting" if place.in_ringcoll else "running"
                groups[f"{what}, at\n{place.stack}"].append(rank)
            else:
                groups["no answer, as when compiled code holds the GIL\n"].append(rank)
        return "".join(f"{name_ranks(ranks)}: {text}" for text, ranks in groups.items())
