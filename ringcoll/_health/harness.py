"""What a waiting rank learns from a test harness, which has the ranks meet between tests."""

from typing import Protocol

from ringcoll._health.deadlines import Pollable
from ringcoll._health.notices import Left


class Harness(Protocol):
    """It takes ranks by their numbers in the job, and answers with their places in `members`."""

    epoch: int  # what failed in an earlier one is forgotten
    ends_test: type[BaseException]  # no test catches it

    def ended(self, members: list[int], ring: str) -> dict[int, Left]:
        """Those that make no more calls until all have met, with the calls made on that ring."""

    def arrive(self, members: list[int]) -> Pollable:
        """It completes when the others too have come to make a ring, and at times sooner."""

    def count_ring(self, members: list[int]) -> None:
        """They have met, which uses up one arrival of each."""


harnesses: list[Harness] = []  # at most one


def ended_ranks(members: list[int], ring: str = "") -> dict[int, Left]:
    return next((harness.ended(members, ring) for harness in harnesses), {})
