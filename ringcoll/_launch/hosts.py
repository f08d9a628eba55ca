"""Host lists and host files."""

import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

_ENTRY = re.compile(
    r"(?P<name>\w[\w.@-]*)"
    r"(?:(?:\s*:\s*|\s+slots\s*=\s*)(?P<slots>\d+))?"
    r"(?:\s+max[-_]slots\s*=\s*\d+)?",
    re.ASCII | re.IGNORECASE,
)
_PART = r"\s*\d{1,9}\s*(?:-\s*\d{1,9}\s*)?"
_RANGE = re.compile(rf"(?P<before>[^[]*)\[(?P<parts>{_PART}(?:,{_PART})*)](?P<after>.*)", re.ASCII)
_MOST_IN_RANGE = 100_000
LOOPBACK = {"127.0.0.1", "localhost"}


class Host(NamedTuple):
    name: str
    slots: int | None


def given_hosts(host_list: str | None, hostfile: str | None) -> list[Host]:
    if host_list is not None and hostfile is not None:
        raise ValueError("give a list of hosts or a host file, not both")
    if hostfile is not None:
        return read_hostfile(hostfile)
    return [] if host_list is None else parse_host_list(host_list)


def parse_host_list(text: str, origin: str = "the host list") -> list[Host]:
    entries = re.split(r",(?![^][]*])", text.strip(", "))  # but not at a comma within brackets
    return _with_slots([host for entry in entries for host in _parse_range(entry, origin)], origin)


def read_hostfile(path: str) -> list[Host]:
    return _with_slots(parse_lines(Path(path).read_text("utf-8-sig", errors="replace"), path), path)


def _with_slots(hosts: list[Host], origin: str) -> list[Host]:
    if not (hosts := [host for host in hosts if host.slots != 0]):
        raise ValueError(f"{origin} names no host with a slot")
    return hosts


def parse_lines(text: str, origin: str) -> list[Host]:
    return [
        host
        for number, line in enumerate(text.splitlines(), 1)
        if (entry := line.partition("#")[0].strip())
        for host in _parse_range(entry, f"{origin}, line {number}")
    ]


def _parse_range(entry: str, where: str) -> list[Host]:
    """`node[08-10,12]:2` is four hosts."""
    if not (match := _RANGE.fullmatch(entry)):
        return [_parse(entry, where)]
    hosts: list[Host] = []
    for part in match["parts"].split(","):
        first, _, last = map(str.strip, part.partition("-"))
        numbers = range(int(first), int(last or first) + 1)
        if not 0 < len(numbers) <= _MOST_IN_RANGE - len(hosts):
            raise ValueError(f"{where}: {entry!r} must count up, {_MOST_IN_RANGE:,} at most")
        names = (f"{match['before']}{number:0{len(first)}}{match['after']}" for number in numbers)
        for name in names:  # which may hold another range
            hosts += _parse_range(name, where)
            if len(hosts) > _MOST_IN_RANGE:
                raise ValueError(f"{where}: {entry!r} names over {_MOST_IN_RANGE:,} hosts")
    return hosts


def _parse(entry: str, where: str) -> Host:
    match = _ENTRY.fullmatch(" ".join(entry.split()))
    if not match:
        raise ValueError(
            f"{where}: expected `host`, `host:2` or `host slots=2` in UTF-8 text, not {entry!r}"
        )
    return Host(match["name"], int(match["slots"]) if match["slots"] else None)


def first_address(hosts: Iterable[str]) -> str:
    """The name by which all of these hosts reach the first."""
    first, *others = [host.rpartition("@")[2] for host in hosts] or ["127.0.0.1"]
    return socket.gethostname() if first in LOOPBACK and set(others) - LOOPBACK else first


def place(hosts: list[Host], ranks: int | None) -> dict[str, int]:
    """Ranks for each host, filling them in order. Hosts with no slot count share what is left."""
    counted = sum(host.slots or 0 for host in hosts)
    open_hosts = sum(host.slots is None for host in hosts)
    left = counted + open_hosts if ranks is None else ranks
    if left > counted and not open_hosts:
        raise ValueError(f"{left} ranks were asked for, but the hosts have {counted} slots")
    spare, placed = max(left - counted, 0), dict[str, int]()
    for name, slots in hosts:
        if slots is None:
            slots = -(-spare // open_hosts)
            spare, open_hosts = spare - slots, open_hosts - 1
        if taken := min(slots, left):
            placed[name] = placed.get(name, 0) + taken
            left -= taken
    return placed
