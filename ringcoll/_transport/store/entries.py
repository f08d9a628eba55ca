"""What a rank writes on the board. It is plain text, because anybody may have written the rest."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ringcoll._extension import NO_EXTENSION, hash_text, native
from ringcoll._transport.store.files import Address, others_can_reach
from ringcoll._transport.topology import surroundings

# The places of ranks that can share memory with no other, and why.
OBSTACLES = {
    "python": NO_EXTENSION,
    "hidden": "others cannot see into its /proc/PID, as after a change of user without an exec",
}
MOST_AGE = 10**9 - 1
_LINE = re.compile(r"([0-9a-f]{16})" + r"\.(\d{1,9})" * 6 + r"\.(\w{1,16})" * 3, re.ASCII)


class Entry(NamedTuple):
    address: Address  # of its inbox
    rank: int
    size: int
    member: int  # its number in the job
    age: int  # above that of every entry that was there before it
    place: str  # ranks with the same one can share memory
    topic: str  # ranks meet only others with the same one

    def line(self, echo: str) -> str:
        return ".".join(map(str, (*self.address, *self[1:], echo)))


def parse(lines: Iterable[str]) -> dict[Entry, set[str]]:
    """Each rank's echoes, one for each of its lines."""
    entries: dict[Entry, set[str]] = {}
    for match in filter(None, map(_LINE.fullmatch, lines)):
        token, *numbers, place, topic, echo = match.groups()
        pid, descriptor, rank, size, member, age = map(int, numbers)
        entry = Entry(Address(token, pid, descriptor), rank, size, member, age, place, topic)
        entries.setdefault(entry, set()).add(echo)
    return entries


def digest(value: object) -> str:
    return f"{hash_text(repr(value)) % 2**64:016x}"


def own_place() -> str:
    if not (native and others_can_reach()):
        return "hidden" if native else "python"
    return digest((surroundings()[:2], os.readlink("/proc/self/ns/pid"), os.geteuid()))
