"""The hosts that an elastic job may use: those that are listed, and on which a rank can start."""

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from ringcoll._front import awake_seconds
from ringcoll._launch import Launch, starter_for
from ringcoll._launch.hosts import Host
from ringcoll.horovod._elastic.discovery import Discovery
from ringcoll.horovod._elastic.errand import Errand

_RETRY_SECONDS = 10.0
_TICK_SECONDS = 0.02


class Pool:
    """It changes only in `poll`, which never waits, and in `settle`."""

    def __init__(
        self,
        job: Launch,
        source: Discovery | dict[str, int],
        start_timeout: float,
        say: Callable[[str], None],
    ) -> None:
        self._job, self._source, self._start_timeout, self._say = job, source, start_timeout, say
        self._working = {"localhost"}
        self._probes: dict[str, Errand] = {}
        self.failed: dict[str, float] = {}  # and when each was last tried

    @property
    def listed(self) -> dict[str, int]:
        return self._source.hosts if isinstance(self._source, Discovery) else self._source

    @property
    def available(self) -> dict[str, int]:
        return {name: slots for name, slots in self.listed.items() if name in self._working}

    def poll(self) -> None:
        if isinstance(self._source, Discovery):
            self._source.poll()
        due = awake_seconds() - _RETRY_SECONDS
        untried = self.listed.keys() - self._working
        self.probe(name for name in untried if self.failed.get(name, due) <= due)
        for name, probe in list(self._probes.items()):
            if result := probe.poll():
                del self._probes[name]
                self._note(name, result.failure)

    def probe(self, names: Iterable[str]) -> None:
        """Begin to find out whether mpiexec can start a process on each of these hosts."""
        for name in set(names) - self._probes.keys() - {"localhost"}:
            starter = starter_for(replace(self._job, ranks=1, hosts=[Host(name, 1)]))
            command = [*starter.mpiexec, sys.executable, "-V"]
            self._probes[name] = Errand(command, self._start_timeout, starter.environment)

    def settle(self) -> None:
        """Wait for a new list, and for the answers of the hosts that are not known to be down."""
        discovery = self._source if isinstance(self._source, Discovery) else None
        if discovery:
            discovery.refresh()
        self.poll()
        while (discovery and not discovery.fresh) or any(map(self._is_in_doubt, self.listed)):
            time.sleep(_TICK_SECONDS)
            self.poll()

    def close(self) -> None:
        if isinstance(self._source, Discovery):
            self._source.close()
        for probe in self._probes.values():
            probe.close()

    def _is_in_doubt(self, name: str) -> bool:
        return name in self._probes and name not in self.failed

    def _note(self, name: str, failure: str | None) -> None:
        if not failure:
            self._working.add(name)
            self.failed.pop(name, None)
            return
        if name not in self.failed:
            self._say(f"leaving out {name}, where mpiexec cannot start a process: {failure}")
        self._working.discard(name)
        self.failed[name] = awake_seconds()
