"""pytest's hooks, for a session whose ranks run each phase of each test together.

After every phase the ranks trade their verdicts, and all log the same report. So pytest takes the
same decisions on each, and only the first needs to be heard.
"""

import math
import signal
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any
from unittest import TestCase

import pytest

from ringcoll._errors import PeerError, RingError
from ringcoll._health.harness import harnesses
from ringcoll._pytest.collection import Collected, compare
from ringcoll._pytest.exchange import Exchange, Status
from ringcoll._pytest.lockstep import End, Lockstep
from ringcoll._pytest.output import Output
from ringcoll._pytest.reports import Verdict, Weight, follows_another_rank, merge, verdict_of
from ringcoll._pytest.rings import open_communicators
from ringcoll._pytest.stuck import Watch
from ringcoll._runtime.forks import flush_output
from ringcoll._runtime.launcher import launched
from ringcoll._settings import Settings, settings_before_a_ring
from ringcoll._transport.mpi.library import load_mpi
from ringcoll._transport.mpi.mailbox import Mailbox

Wrapper = Generator[None, Any, Any]
_Fixture = tuple[str, bool]  # the name of one that a phase began to set up, and whether it could
_OUTPUT_SECONDS = 0.3  # mpiexec drops the output that it has yet to pass on when a rank aborts
_ABORT_SECONDS = 5


def start(session: pytest.Session, has_failed: bool, unmute: Callable[[], None]) -> "Ranks | None":
    """None if this is no job of several ranks, or a session inside another's test."""
    if harnesses or not (place := launched()) or place.size < 2:
        return None
    try:
        load_mpi()
    except RingError:  # the tests start MPI themselves, or will say what is wrong
        return None
    settings = settings_before_a_ring()
    for ring in open_communicators() if has_failed else ():
        ring.break_because("failed to collect the tests")
    try:
        mailbox = Mailbox(settings, "pytest's start")
    except RingError as error:
        raise pytest.UsageError(
            f"{error}. To run without ringcoll's plugin: -p no:ringcoll"
        ) from None
    return Ranks(session, Exchange(mailbox), settings, unmute)


class Ranks:
    def __init__(
        self,
        session: pytest.Session,
        exchange: Exchange,
        settings: Settings,
        unmute: Callable[[], None],
    ) -> None:
        self._session, self._exchange = session, exchange
        self._lockstep, self._output = Lockstep(exchange), Output(session, exchange.rank, unmute)
        self._watch = Watch(exchange, settings, self._output.say, self._end_job)
        exchange.while_waiting = self._watch
        self._fixtures: list[tuple[_Fixture, Callable[[], None]]] = []
        # Some phases have a trade in their middle. A rank that never gets there makes up for it.
        self._owes_trade, self._is_in_call = True, False
        self._subtest: Verdict | None = None  # the first to fail
        self._unlogged: pytest.TestReport | None = None
        self._earlier: pytest.TestReport | None = None  # this test's, if it has not passed
        self._why_ended = ""

    def compare_collections(self, errors: list[pytest.CollectReport]) -> None:
        # Not the item's own id, to which some projects add the rank.
        tests = [f"{item.listchain()[-2].nodeid}::{item.name}" for item in self._session.items]
        own = Collected(tests, [(report.nodeid, report.longreprtext) for report in errors])
        statuses = self._lockstep.trade("has collected the tests", bool(errors), own)
        self._lockstep.restore(statuses, any(status.in_trouble for status in statuses))
        compare(self._session, [status.details for status in statuses], self._exchange.rank)

    def before_fixtures(self) -> None:
        """A mark may have skipped the test on some ranks. Then none sets up any fixture."""
        if self._exchange.is_open:
            self._owes_trade = False
            statuses = self._lockstep.trade("is ready for the next test")
            if ranks := [rank for rank, status in enumerate(statuses) if status.in_trouble]:
                raise PeerError(f"rank {ranks[0]} {statuses[ranks[0]].reason}", ranks)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Wrapper:
        is_set_up = False
        try:
            value, is_set_up = (yield), True
            return value
        finally:
            fixture = fixturedef.argname, is_set_up
            self._fixtures.append((fixture, partial(fixturedef.finish, request)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        case = getattr(item, "instance", None)
        if isinstance(case, TestCase) and not item.config.getoption("usepdb"):
            self._owes_trade = True
            vars(case)["tearDown"] = partial(self._tear_down, item, case.tearDown)
        self._is_in_call = True
        try:
            return (yield)
        finally:
            self._is_in_call = False

    def _tear_down(self, item: pytest.Item, tear_down: Callable[[], None]) -> None:
        """unittest's is part of the call, but must not pair with another rank's test."""
        if self._exchange.is_open and self._owes_trade:
            has_failed = bool(getattr(item, "_excinfo", None))
            self._trade_midway(f"has ended the body of {item.nodeid}", has_failed, None, True)
        tear_down()

    def _trade_midway(self, reason: str, in_trouble: bool, details: object, restores: bool) -> None:
        self._owes_trade = False
        statuses = self._lockstep.trade(reason, in_trouble, details)
        if restores:
            self._lockstep.restore(statuses, any(status.in_trouble for status in statuses))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[Any]) -> Wrapper:
        if self._is_in_call or not self._exchange.is_open:
            report = yield
            if report.failed:  # a subtest, and the ranks need not have the same ones
                self._subtest = self._subtest or verdict_of(report, call)
            return report
        # pytest-timeout's signal is for the ranks that are late, which have their own.
        left, interval = signal.setitimer(signal.ITIMER_REAL, 0)
        try:
            self._watch.time_limit = left or math.inf
            report = self._unlogged = yield
            verdict, self._subtest = self._subtest or verdict_of(report, call), None
            if self._earlier and verdict and verdict.weight is Weight.FOLLOWED:
                report.outcome, report.longrepr, verdict = "passed", None, None  # no news
                report.__dict__.pop("wasxfail", None)
            self._end_phase(item, report, verdict)
        finally:
            self._unlogged, self._watch.time_limit = None, math.inf
            signal.setitimer(signal.ITIMER_REAL, left, interval)
        if report.failed and hasattr(item.ihook, "pytest_timeout_cancel_timer"):
            item.ihook.pytest_timeout_cancel_timer(item=item)  # as on the rank that failed
        if report.when == "teardown":
            if self._earlier and report.passed:  # JUnit takes a test's output from here
                report.sections = self._earlier.sections
            self._earlier, self._owes_trade = None, True
        elif not report.passed:
            self._earlier = report
        return report

    def _end_phase(
        self, item: pytest.Item, report: pytest.TestReport, verdict: Verdict | None
    ) -> None:
        fixtures, self._fixtures = self._fixtures, []
        own = verdict, [fixture for fixture, _ in fixtures], self._session.testsfailed
        reason = f"has ended the {report.when} of {item.nodeid}"
        if verdict:
            reason = (
                f"has {verdict.outcome} in the {report.when} of {item.nodeid} ({verdict.message})"
            )
        if self._owes_trade:
            self._trade_midway(reason, bool(verdict), own, restores=report.when == "call")
        statuses = self._lockstep.trade(reason, bool(verdict), own)
        self._merge(report, dict(enumerate(statuses)))
        if not report.passed:
            verdicts, everyones, failures = zip(*(status.details for status in statuses))
            self._session.testsfailed = max(failures)  # which counts each rank's own subtests
            all_skip = all(each and each.weight is Weight.SKIPPED for each in verdicts)
            if differ := not (all_skip and all(each == everyones[0] for each in everyones)):
                self._exchange.hold()
                for fixture, finish in reversed(fixtures):
                    if not all(fixture in each for each in everyones):
                        _undo(item, finish)
            self._lockstep.restore(statuses, differ)
        elif report.when == "teardown":
            self._lockstep.restore(statuses, False)

    def _merge(self, report: pytest.TestReport, statuses: dict[int, Status]) -> None:
        firsts = {r: s.details[0] for r, s in statuses.items() if isinstance(s.details, tuple)}
        if verdicts := {rank: each for rank, each in firsts.items() if isinstance(each, Verdict)}:
            merge(report, verdicts, self._exchange.ranks)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._why_ended = excinfo.exconly()

    def pytest_internalerror(self, excrepr: object) -> None:
        self._why_ended = str(excrepr)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Wrapper:
        if self._exchange.is_open:
            reason = f"has ended the session: {self._why_ended}".rstrip(": ")
            own = End(exitstatus, list(self._output.warnings))
            statuses = self._lockstep.trade(reason, bool(self._why_ended), own, is_last=True)
            if all(isinstance(status.details, End) for status in statuses):
                self._output.add_warnings([status.details for status in statuses])
                # Fixtures may be left to tear down.
                self._lockstep.restore(statuses, any(status.in_trouble for status in statuses))
            else:  # a rank has finalized MPI
                self._lockstep.close()
        return (yield)

    def finish(self, exit_status: int) -> int:
        """No rank exits before the report is out, because a launcher might then end the others."""
        if not self._exchange.is_open:
            return exit_status
        flush_output()
        statuses = self._lockstep.trade("has reported", details=End(exit_status, []), is_last=True)
        self._lockstep.close()
        return max(s.details.exit_status for s in statuses if isinstance(s.details, End))

    def _end_job(self, text: str) -> None:
        """This rank reports for all, as the first may be stuck."""
        arrived = self._exchange.arrived
        self._lockstep.close()
        try:
            if report := self._unlogged:
                self._merge(report, {rank: status for rank, (status, _) in arrived.items()})
                if not report.failed:
                    vars(report).pop("wasxfail", None)
                    report.outcome, report.longrepr = "failed", text
            self._output.take_over(report)
        finally:
            flush_output()
            self._output.say(text)
            time.sleep(_OUTPUT_SECONDS)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_ABORT_SECONDS)
            self._exchange.mailbox.abort(pytest.ExitCode.TESTS_FAILED)


def _undo(item: pytest.Item, finish: Callable[[], None]) -> None:
    """Tear down a fixture that not all ranks have, so that all set it up anew for the next test."""
    try:
        finish()
    except (Exception, pytest.fail.Exception) as error:
        if not follows_another_rank(error):
            item.addfinalizer(partial(_raise, error))


def _raise(error: BaseException) -> None:
    raise error
