"""From each rank's report of a phase to one that all of them log."""

import pickle
from collections import defaultdict
from enum import IntEnum
from typing import Any, NamedTuple

import pytest

from ringcoll._errors import MismatchError, RingError, RingTimeoutError, name_ranks, summarize


class Weight(IntEnum):
    """The heaviest verdict stands for all."""

    UNEXPECTED_PASS = 1  # a strict xfail, which another rank's failure would fulfil
    FOLLOWED = 2  # it raised because another rank had ended
    SKIPPED = 3
    EXPECTED_FAILURE = 4
    FAILED = 5


class Verdict(NamedTuple):
    """Of a phase that has not passed on a rank."""

    weight: Weight
    order: tuple[bool, float]  # by which the first is found
    where: str
    message: str
    outcome: str
    longrepr: bytes
    sections: list[tuple[str, str]]
    wasxfail: str | None


def verdict_of(report: pytest.TestReport, call: pytest.CallInfo[Any]) -> Verdict | None:
    if report.passed:
        return None
    error, wasxfail = call.excinfo and call.excinfo.value, getattr(report, "wasxfail", None)
    if error and follows_another_rank(error):
        weight = Weight.FOLLOWED
    elif report.skipped:
        weight = Weight.SKIPPED if wasxfail is None else Weight.EXPECTED_FAILURE
    else:
        is_pass = report.longreprtext.startswith(("[XPASS(strict)]", "Unexpected success"))
        weight = Weight.UNEXPECTED_PASS if is_pass else Weight.FAILED
    crash = getattr(report.longrepr, "reprcrash", None)
    message = call.excinfo.exconly(tryshort=True) if call.excinfo else report.longreprtext
    where = f"{crash.path}:{crash.lineno}: {type(error).__name__}" if crash else message
    if isinstance(error, RingError) and _first_cause(error) is not error:  # as in a `finally`
        where = message = summarize(error := _first_cause(error))
    try:
        longrepr = pickle.dumps(report.longrepr)
    except Exception:  # it is some other plugin's
        longrepr = pickle.dumps(report.longreprtext)
    # A ring's error may come of a failure that another rank is still dealing with.
    order = isinstance(error, RingError), call.stop
    first_line = message.strip().partition("\n")[0]
    return Verdict(
        weight, order, where, first_line, report.outcome, longrepr, report.sections, wasxfail
    )


def _first_cause(error: BaseException) -> BaseException:
    seen = []
    while (cause := error.__cause__ or error.__context__) and cause not in seen:
        seen.append(error := cause)
    return error


def follows_another_rank(error: BaseException) -> bool:
    error = _first_cause(error)
    if isinstance(error, BaseExceptionGroup):
        return all(map(follows_another_rank, error.exceptions))
    if isinstance(error, RingError):
        return bool(error.ranks) and not isinstance(error, MismatchError | RingTimeoutError)
    return isinstance(error, RuntimeError) and "PeerError: " in str(error)  # from XLA or autograd


def merge(report: pytest.TestReport, verdicts: dict[int, Verdict], ranks: int) -> None:
    """Give `report` the outcome, traceback and output of the rank that failed first."""
    weight = max(verdict.weight for verdict in verdicts.values())
    chosen = [rank for rank in verdicts if verdicts[rank].weight == weight]
    chosen.sort(key=lambda rank: verdicts[rank].order)
    first = verdicts[chosen[0]]
    vars(report).pop("wasxfail", None)
    vars(report).update(
        outcome=first.outcome, longrepr=pickle.loads(first.longrepr), sections=first.sections
    )
    if first.wasxfail is not None:
        report.wasxfail = first.wasxfail
    if report.failed:
        alike = defaultdict(list)
        for rank in chosen:
            alike[verdicts[rank].where].append(rank)
        lines = [
            f"{name_ranks(each)} failed: {verdicts[each[0]].message}" for each in alike.values()
        ]
        lines.append(f"The traceback and the output are those of rank {chosen[0]}.")
        if hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("ranks", "\n".join(lines))  # type: ignore[union-attr]
        else:
            report.longrepr = "\n".join([report.longreprtext, "", *lines])
    elif isinstance(report.longrepr, tuple) and len(chosen) < ranks:
        path, line, reason = report.longrepr
        report.longrepr = path, line, f"{reason} (on {name_ranks(chosen)})"
