"""The ranks compare what they have collected."""

from collections import defaultdict
from itertools import zip_longest
from typing import NamedTuple

import pytest

from ringcoll._errors import name_ranks


class Collected(NamedTuple):
    tests: list[str]
    errors: list[tuple[str, str]]  # each collector's id, and its text


def compare(session: pytest.Session, everyones: list[Collected], rank: int) -> None:
    """Report the other ranks' errors here too, and stop unless all have the same tests."""
    errors = defaultdict(list)
    for other, collected in enumerate(everyones):
        for error in collected.errors:
            errors[error].append(other)
    for (name, text), ranks in errors.items():
        # One that only tells of another rank's adds nothing.
        if rank not in ranks and ("ringcoll.PeerError" not in text or len(errors) == 1):
            _report(session, name, f"{text}\n\n{name_ranks(ranks)} failed")
    if errors and not session.config.option.continue_on_collection_errors:
        return
    for position, names in enumerate(zip_longest(*(each.tests for each in everyones)), 1):
        if len(set(names)) > 1:
            lines = [f"The ranks collected different tests. As test number {position},"]
            for name in dict.fromkeys(names):
                ranks = [other for other, theirs in enumerate(names) if theirs == name]
                lines.append(f"  {name_ranks(ranks)} found {name or 'none'}")
            lines.append("All must have the same tests, with the same ids and in the same order.")
            _report(session, "", "\n".join(lines))
            raise session.Interrupted("the ranks collected different tests")


def _report(session: pytest.Session, name: str, text: str) -> None:
    session.config.hook.pytest_collectreport(report=pytest.CollectReport(name, "failed", text, []))
