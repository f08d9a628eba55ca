"""Runs an elastic job: starts it again when it loses a rank, or when its hosts change."""

import math
import signal
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace

from ringcoll._front import awake_seconds
from ringcoll._launch import Launch, launch_once
from ringcoll._launch.hosts import Host, place
from ringcoll._launch.supervisor import Ending
from ringcoll.horovod._elastic.commits import Commits
from ringcoll.horovod._elastic.discovery import Discovery
from ringcoll.horovod._elastic.pool import Pool
from ringcoll.horovod._elastic.rules import Elastic, JobRules, checked
from ringcoll.horovod._elastic.server import Server

# A script that always runs out of memory, or crashes, looks just like one that loses a rank.
_MOST_FRUITLESS_STARTS = 10
_EXIT_SECONDS = 30.0  # for ranks to exit once they have committed for a resize
_PROBE_SECONDS = 30.0  # between looks at the hosts, until the ranks' connections take over
_WAIT_SECONDS = 0.05
# What Hydra and Open MPI return when a rank's wrapper was killed too, and so could not report.
_KILLED_STATUSES = (signal.SIGKILL, 128 + signal.SIGKILL)


def launch_elastic(job: Launch, options: Elastic, verbose: bool = False) -> int:
    """Run the job to its end, and return the status of its last start."""
    rules = checked(job, options)
    script = options.host_discovery_script
    source = rules.hosts if script is None else Discovery(script, options.slots, _say)
    with closing(Pool(job, source, rules.start_timeout, _say)) as pool:
        return _Driver(job, rules, pool, verbose).run()


class _Driver:
    def __init__(self, job: Launch, rules: JobRules, pool: Pool, verbose: bool) -> None:
        self._job, self._rules, self._pool, self._verbose = job, rules, pool, verbose
        self._commits = Commits()
        self._hosts: dict[str, int] = {}  # and the ranks on each
        self._probed_at = 0.0

    def run(self) -> int:
        resets = fruitless = 0
        self._pool.settle()
        self._wait_for_hosts(first=True)
        while True:
            changes = self._commits.changes
            ending, server = self._start()
            resized = server.resizing_since < math.inf
            if ending.interrupted or not (ending.status or resized):
                return ending.status
            self._pool.probe(() if resized else self._hosts)
            self._pool.settle()
            lost_a_host = bool(self._hosts.keys() - self._pool.available.keys())
            if not (resized or lost_a_host or _lost_a_rank(ending, server)):
                return ending.status
            resets += 1
            fruitless = 0 if resized or self._commits.changes > changes else fruitless + 1
            if resets > self._rules.reset_limit:
                _say(f"giving up: the job has reached its reset limit of {resets - 1}")
                return ending.status or 1
            if fruitless == _MOST_FRUITLESS_STARTS:
                _say(f"giving up: {fruitless} starts in a row failed before a new commit")
                return ending.status
            self._wait_for_hosts(first=False)
            cause = "the hosts have changed" if resized else "a rank was lost"
            hosts = ",".join(f"{name}:{ranks}" for name, ranks in self._hosts.items())
            origin = "the last commit" if self._commits.changes else "the beginning"
            _say(f"reset {resets}: {cause}; starting again on {hosts} from {origin}")

    def _wait_for_hosts(self, first: bool) -> None:
        pool, rules = self._pool, self._rules
        began, told = awake_seconds(), False
        while True:
            slots = sum(pool.available.values())
            short_list = first and sum(pool.listed.values()) < rules.first_ranks
            needed = rules.first_ranks if short_list else rules.min_ranks
            if slots >= needed:
                break
            shortage = f"the job needs {needed} slots, and its hosts have {slots}"
            if first and rules.hosts:  # more likely a mistake in the list than a passing fault
                raise ValueError(shortage)
            if awake_seconds() - began > rules.timeout:
                raise TimeoutError(f"giving up after {rules.timeout:g} s: {shortage}")
            if not told:
                _say(f"waiting up to {rules.timeout:g} s: {shortage}")
            told = True
            time.sleep(_WAIT_SECONDS)
            pool.poll()
        # The hosts in use keep their order, so that rank 0 stays with the files that it wrote.
        names = [name for name in self._hosts | pool.available if name in pool.available]
        self._hosts = place([Host(name, pool.available[name]) for name in names], self._ranks())

    def _ranks(self) -> int:
        return int(min(sum(self._pool.available.values()), self._rules.max_ranks))

    def _start(self) -> tuple[Ending, Server]:
        job = replace(self._job, ranks=None, hosts=[Host(*each) for each in self._hosts.items()])
        job.variables = job.variables | {"HOROVOD_ELASTIC": "1"}
        self._probed_at = awake_seconds()
        with closing(Server(self._commits, self._hosts)) as server:
            ending = launch_once(job, self._verbose, server.invitation, lambda: self._watch(server))
        return ending, server

    def _watch(self, server: Server) -> bool:
        """Keep the server's news of the hosts up to date. True if the ranks must be ended."""
        now = awake_seconds()
        if not server.all_connected and now - self._probed_at > _PROBE_SECONDS:
            self._probed_at = now
            self._pool.probe(self._hosts)
        self._pool.poll()
        available = self._pool.available
        server.hosts_changed = self._ranks() > sum(self._hosts.values()) or any(
            available.get(name, 0) < ranks for name, ranks in self._hosts.items()
        )
        overdue = now - server.resizing_since > _EXIT_SECONDS
        return bool(overdue or server.silent or self._hosts.keys() & self._pool.failed.keys())


def _lost_a_rank(ending: Ending, server: Server) -> bool:
    """As opposed to a failure of the script's own, which another start would only repeat."""
    # A rank that calls os._exit vanishes too, but its wrapper reports a status.
    if server.silent or any(ending.statuses.get(r, -1) < 0 for r in server.vanished_first()):
        return True
    if ending.first_failed is None:
        return ending.status in _KILLED_STATUSES and not server.left
    status = ending.statuses.get(ending.first_failed, 0)
    # A crash while the interpreter shuts down would only come again.
    return status == -signal.SIGKILL or (status < 0 and ending.first_failed not in server.left)


def _say(text: str) -> None:
    with suppress(OSError):
        print(f"horovodrun: {text}", file=sys.stderr, flush=True)
