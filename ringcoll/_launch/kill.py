"""Signals ranks. The launcher calls this for its own host, and runs it as a job for the others."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from ringcoll._launch.processes import place, this_host


class RankProcesses(NamedTuple):
    """The process group of a rank and its wrapper."""

    id: int
    host: str


def kill_here(number: int, groups: Iterable[RankProcesses]) -> None:
    for group in groups:
        if group.host == this_host():
            with suppress(ProcessLookupError):
                os.killpg(group.id, number)


def words_for(number: int, groups: Mapping[int, RankProcesses]) -> list[str]:
    """The arguments of `main`."""
    return [f"{number:d}", *(f"{rank},{id},{host}" for rank, (id, host) in groups.items())]


def main(words: list[str]) -> int:
    """mpiexec places this job as it did the first, so each rank signals its counterpart."""
    number, *groups = words
    for rank, id, host in (entry.split(",") for entry in groups):
        if rank == place()["RANK"]:
            kill_here(int(number), [RankProcesses(int(id), host)])
            return int(host != this_host())
    return 0
