"""pytest's hooks, for a session whose ranks run each phase of each test together.

After every phase the ranks trade their verdicts, and all log the same report. So pytest takes the
same decisions on each, and only the first needs to be heard.
"""

import math
import os
import signal
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

import pytest

from ringcoll._errors import PeerError, RingError, name_ranks
from ringcoll._health.harness import harnesses
from ringcoll._pytest import rings
from ringcoll._pytest.collection import Collected, compare
from ringcoll._pytest.exchange import Exchange, Status
from ringcoll._pytest.reports import Verdict, Weight, follows_another_rank, merge, verdict_of
from ringcoll._pytest.stuck import Watch
from ringcoll._ring import start_afresh
from ringcoll._runtime.forks import flush_output
from ringcoll._runtime.launcher import launched
from ringcoll._settings import Settings, read_settings
from ringcoll._transport.mpi import departures
from ringcoll._transport.mpi.library import load_mpi
from ringcoll._transport.mpi.mailbox import Mailbox

Wrapper = Generator[None, Any, Any]
_OUTPUT_SECONDS = 0.3  # mpiexec drops the output that it has yet to pass on when a rank aborts
_ABORT_SECONDS = 5


_Fixture = tuple[str, bool]  # the name of one that a phase began to set up, and whether it could


class _End(NamedTuple):
    exit_status: int
    warnings: list[tuple[str, str, int, str]]  # each one's text, file, line and test


def start(session: pytest.Session, has_failed: bool, unmute: Callable[[], None]) -> "Ranks | None":
    """None if this is no job of several ranks, or a session inside another's test."""
    if harnesses or not (place := launched()) or place.size < 2:
        return None
    try:
        load_mpi()
    except RingError:  # the tests start MPI themselves, or will say what is wrong
        return None
    settings = Settings()
    with suppress(ValueError):  # the first call reports it
        settings = read_settings({})
    for ring in rings.open_communicators() if has_failed else ():
        ring.halt("failed to collect the tests")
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
        self._session, self._exchange, self._unmute = session, exchange, unmute
        self._plugins = session.config.pluginmanager
        self._fixtures: list[tuple[_Fixture, Callable[[], None]]] = []
        self._is_ready = self._is_in_call = False
        self._subtest: Verdict | None = None  # the first to fail
        self._unlogged: pytest.TestReport | None = None
        self._failed: pytest.TestReport | None = None  # this test's first
        self._warnings: dict[tuple[str, str, int, str], None] = {}
        self._why_ended = ""
        exchange.while_waiting = self._watch = Watch(exchange, settings, self._say, self._end_job)
        harnesses.append(exchange)
        departures.before_leaving.append(self._leave)
        os.register_at_fork(after_in_child=self._disown)
        every = self._plugins.get_plugins() if exchange.rank else ()
        self._junit: dict[Any, str] = {p: p.logfile for p in every if type(p).__name__ == "LogXML"}
        for plugin in self._junit:
            plugin.logfile = os.devnull

    def compare_collections(self, errors: list[pytest.CollectReport]) -> None:
        tests = [item.nodeid for item in self._session.items]
        own = Collected(tests, [(report.nodeid, report.longreprtext) for report in errors])
        statuses = self._trade("has collected the tests", bool(errors), own)
        self._restore(statuses, any(status.in_trouble for status in statuses))
        compare(self._session, [status.details for status in statuses], self._exchange.rank)

    def before_fixtures(self) -> None:
        """A mark may have skipped the test on some ranks. Then none sets up any fixture."""
        if self._exchange.is_open:
            self._is_ready = True
            statuses = self._trade("is ready for the next test")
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
    def pytest_runtest_call(self) -> Wrapper:
        self._is_in_call = True
        try:
            return (yield)
        finally:
            self._is_in_call = False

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
            self._end_phase(item, report, verdict)
        finally:
            self._unlogged, self._watch.time_limit = None, math.inf
            signal.setitimer(signal.ITIMER_REAL, left, interval)
        if report.failed and hasattr(item.ihook, "pytest_timeout_cancel_timer"):
            item.ihook.pytest_timeout_cancel_timer(item=item)  # as on the rank that failed
        return report

    def _end_phase(
        self, item: pytest.Item, report: pytest.TestReport, verdict: Verdict | None
    ) -> None:
        fixtures, self._fixtures = self._fixtures, []
        own = verdict, [fixture for fixture, _ in fixtures]
        did = f"has {verdict.outcome} in" if verdict else "has ended"
        reason = f"{did} the {report.when} of {item.nodeid}"
        reason += f" ({verdict.message})" if verdict else ""
        if report.when == "setup" and not self._is_ready:
            self._trade(reason, bool(verdict), own)  # in place of `before_fixtures`
        self._is_ready = False
        statuses = self._trade(reason, bool(verdict), own)
        self._merge(report, dict(enumerate(statuses)))
        if not report.passed:
            verdicts, everyones = zip(*(status.details for status in statuses))
            all_skip = all(each and each.weight is Weight.SKIPPED for each in verdicts)
            if differ := not (all_skip and all(each == everyones[0] for each in everyones)):
                self._exchange.hold(statuses)
                for fixture, finish in reversed(fixtures):
                    if not all(fixture in each for each in everyones):
                        _undo(item, finish)
            self._restore(statuses, differ)
        elif report.when == "teardown":
            self._restore(statuses, False)
        if report.when == "teardown":
            if self._failed and report.passed:  # JUnit takes a test's output from here
                report.sections = self._failed.sections
            self._failed = None
        elif report.failed:
            self._failed = report

    def _merge(self, report: pytest.TestReport, statuses: dict[int, Status]) -> None:
        firsts = {rank: status.details and status.details[0] for rank, status in statuses.items()}
        if verdicts := {rank: each for rank, each in firsts.items() if isinstance(each, Verdict)}:
            merge(report, verdicts, self._exchange.ranks)

    def _restore(self, statuses: list[Status], after_failure: bool) -> None:
        def trade() -> list[Status]:
            cause = next((status for status in statuses if status.in_trouble), statuses[0])
            reason = f"has heard that rank {statuses.index(cause)} {cause.reason}"
            again = self._trade(reason, after_failure, is_last=cause.is_last)
            self._exchange.next_epoch()
            return again

        if after_failure or rings.out_of_step(statuses):
            self._exchange.hold(statuses)
            rings.restore(statuses, after_failure, trade)
        else:
            self._exchange.next_epoch()
            start_afresh(())

    def _trade(
        self, reason: str, in_trouble: bool = False, details: object = None, is_last: bool = False
    ) -> list[Status]:
        """A rank that runs no more tests ends the session for all, and waits until they say so."""
        exchange = self._exchange
        while True:
            own = Status(reason, in_trouble, rings.standings(), details, is_last)
            statuses = exchange.trade(own)
            ended = [rank for rank, status in enumerate(statuses) if status.is_last]
            if is_last and len(ended) < exchange.ranks:
                continue
            if ended and not is_last:
                first = statuses[ended[0]]
                code = first.details.exit_status if isinstance(first.details, _End) else None
                pytest.exit(f"rank {ended[0]} {first.reason}", code)
            if exchange.interrupt and not is_last:
                raise exchange.interrupt
            return statuses

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._why_ended = excinfo.exconly()

    def pytest_internalerror(self, excrepr: object) -> None:
        self._why_ended = str(excrepr)

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, nodeid: str
    ) -> None:
        each = warning_message
        self._warnings[
            f"{each.category.__name__}: {each.message}", each.filename, each.lineno, nodeid
        ] = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Wrapper:
        if self._exchange.is_open:
            reason = f"has ended the session: {self._why_ended}".rstrip(": ")
            own = _End(exitstatus, list(self._warnings))
            statuses = self._trade(reason, bool(self._why_ended), own, is_last=True)
            if all(isinstance(status.details, _End) for status in statuses):
                self._add_warnings([status.details for status in statuses])
                # Fixtures may be left to tear down.
                self._restore(statuses, any(status.in_trouble for status in statuses))
            else:  # a rank has finalized MPI
                self._close()
        return (yield)

    def _add_warnings(self, ends: list[_End]) -> None:
        """Those that the first rank has not had itself."""
        ranks = defaultdict(list)
        for rank, end in enumerate(ends):
            for warning in end.warnings:
                ranks[warning].append(rank)
        for (text, file, line, nodeid), each in ranks.items():
            if 0 not in each:
                message = warnings.WarningMessage(
                    f"on {name_ranks(each)}, {text}", Warning, file, line
                )
                self._plugins.hook.pytest_warning_recorded.call_historic(
                    kwargs={
                        "warning_message": message,
                        "when": "runtest",
                        "nodeid": nodeid,
                        "location": None,
                    }
                )

    def finish(self, exit_status: int) -> int:
        """No rank exits before the report is out, because a launcher might then end the others."""
        if not self._exchange.is_open:
            return exit_status
        flush_output()
        statuses = self._trade("has reported", details=_End(exit_status, []), is_last=True)
        self._close()
        return max(s.details.exit_status for s in statuses if isinstance(s.details, _End))

    def _leave(self, reason: str) -> None:
        """MPI is about to be finalized."""
        if self._exchange.is_open:
            self._trade(reason, True, is_last=True)
            self._close()

    def _close(self) -> None:
        self._exchange.close()
        harnesses.clear()

    def _disown(self) -> None:
        """In a forked child, where the lock may be held for good."""
        self._exchange.is_open = False
        harnesses.clear()

    def _say(self, text: str) -> None:
        capture = self._plugins.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(f"\n{text}", file=sys.stderr, flush=True)

    def _end_job(self, text: str) -> None:
        """This rank reports for all, as the first may be stuck."""
        plugins, arrived = self._plugins, self._exchange.arrived
        self._close()
        try:
            self._unmute()
            for plugin, logfile in self._junit.items():
                plugin.logfile = logfile
            if report := self._unlogged:
                self._merge(report, {rank: status for rank, (status, _) in arrived.items()})
                if not report.failed:
                    vars(report).pop("wasxfail", None)
                    report.outcome, report.longrepr = "failed", text
                plugins.hook.pytest_runtest_logreport(report=report)
            # The runner's part would tear down fixtures, which may wait for the stuck ranks.
            finish = plugins.subset_hook_caller(
                "pytest_sessionfinish", [plugins.get_plugin("runner")]
            )
            finish(session=self._session, exitstatus=pytest.ExitCode.TESTS_FAILED)
        finally:
            flush_output()
            self._say(text)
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
