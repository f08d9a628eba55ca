"""What a rank reports. A batch travels as one line of JSON."""

import json
from typing import NamedTuple, Self

DONE, FAILED, UNFINISHED = "done", "failed", "unfinished"


class CallRecord(NamedTuple):
    """One rank's part in a call. Times are seconds on that rank's clock."""

    ring: str
    number: int  # on that ring, and the same on all its ranks
    label: str
    start: float
    end: float
    wait: float
    state: str


class Span(NamedTuple):
    """What a front end shows on a track of its own."""

    track: str
    label: str
    start: float
    end: float
    details: dict[str, object]


class Batch(NamedTuple):
    rank: int  # in COMM_WORLD, as the members are
    members: dict[str, list[int]]  # of the calls' rings
    calls: list[CallRecord]
    spans: list[Span]

    def encode(self) -> bytes:
        # The first newline ends whatever an interrupted write has left.
        return f"\n{json.dumps(self, separators=(',', ':'))}\n".encode()

    @classmethod
    def decode(cls, line: bytes) -> Self:
        rank, members, calls, spans = json.loads(line)
        return cls(rank, members, list(map(CallRecord._make, calls)), list(map(Span._make, spans)))
