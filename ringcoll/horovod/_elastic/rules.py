"""An elastic job's options, checked and with their defaults."""

import math
import os
from typing import NamedTuple

from ringcoll._launch import Launch, hosts_for
from ringcoll._launch.hosts import Host, place


class Elastic(NamedTuple):
    """As they were given. Any of them makes a job elastic."""

    min_np: int | None = None
    max_np: int | None = None
    slots: int | None = None
    host_discovery_script: str | None = None
    reset_limit: int | None = None
    elastic_timeout: float | None = None

    @property
    def wanted(self) -> bool:
        return any(option is not None for option in self)


class JobRules(NamedTuple):
    first_ranks: int  # the slots that the first start waits for
    min_ranks: int
    max_ranks: float
    hosts: dict[str, int]  # with their slots; none if a script names them
    reset_limit: float
    timeout: float  # of a wait for enough slots
    start_timeout: float  # for a host to start a process


def checked(job: Launch, options: Elastic) -> JobRules:
    for flag, value, least in (
        ("-np", job.ranks, 1),
        ("--min-np", options.min_np, 1),
        ("--max-np", options.max_np, 1),
        ("--slots-per-host", options.slots, 1),
        ("--reset-limit", options.reset_limit, 0),
        ("--elastic-timeout", options.elastic_timeout, 0),
    ):
        if value is not None and not value >= least:
            raise ValueError(f"{flag} must be at least {least}, not {value}")
    if not (first := job.ranks or options.min_np):
        raise ValueError("an elastic job needs -np or --min-np")
    least, most = options.min_np or first, options.max_np or math.inf
    if least > first:
        raise ValueError(f"--min-np {least} is more than -np {first}")
    if first > most:
        raise ValueError(f"--max-np {most} is less than the {first} ranks to start with")
    if options.host_discovery_script is not None and job.hosts:
        raise ValueError("give hosts or a host discovery script, not both")
    return JobRules(
        first,
        least,
        most,
        _fixed_hosts(job, first, options.slots) if options.host_discovery_script is None else {},
        math.inf if options.reset_limit is None else options.reset_limit,
        options.elastic_timeout or _seconds("HOROVOD_ELASTIC_TIMEOUT", 600),
        _seconds("HOROVOD_START_TIMEOUT", 30),
    )


def _fixed_hosts(job: Launch, ranks: int, slots: int | None) -> dict[str, int]:
    hosts = [Host(name, own or slots) for name, own in hosts_for(job) or [Host("localhost", None)]]
    return place(hosts, max(ranks, sum(host.slots or 1 for host in hosts)))


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or default
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise ValueError(f"{variable} must be a positive number of seconds, not {text!r}")
