"""What a link is asked to run, and the constants of its protocol."""

from typing import NamedTuple

from ringcoll._schedule import Schedule

DIGEST_BYTES = 16
DISSENT = bytes(DIGEST_BYTES)  # agrees with nothing, itself included


class Tag:
    OPENING = 1
    SEGMENT = 2
    NOTICE = 3
    GREETING = 4
    FIRST_FREE = 5


class Job(NamedTuple):
    digest: bytes
    schedule: Schedule
    label: str  # the call, as messages name it
