"""What reaches the terminal and the JUnit file, besides the tests' reports."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from warnings import WarningMessage

import pytest

from ringcoll._errors import name_ranks
from ringcoll._pytest.lockstep import End


class Output:
    """Only the first rank writes, until another takes over."""

    def __init__(self, session: pytest.Session, rank: int, unmute: Callable[[], None]) -> None:
        self._session, self._plugins, self._unmute = session, session.config.pluginmanager, unmute
        self.warnings: dict[tuple[str, str, int, str], None] = {}
        every = self._plugins.get_plugins() if rank else ()
        self._junit: dict[Any, str] = {p: p.logfile for p in every if type(p).__name__ == "LogXML"}
        for plugin in self._junit:
            plugin.logfile = os.devnull
        self._plugins.register(self)

    def pytest_warning_recorded(self, warning_message: WarningMessage, nodeid: str) -> None:
        text = f"{warning_message.category.__name__}: {warning_message.message}"
        self.warnings[text, warning_message.filename, warning_message.lineno, nodeid] = None

    def add_warnings(self, ends: list[End]) -> None:
        """Those that the first rank has not had itself."""
        ranks = defaultdict(list)
        for rank, end in enumerate(ends):
            for warning in end.warnings:
                ranks[warning].append(rank)
        for (text, file, line, nodeid), each in ranks.items():
            if 0 not in each:
                message = WarningMessage(f"on {name_ranks(each)}, {text}", Warning, file, line)
                where = {"when": "runtest", "nodeid": nodeid, "location": None}
                hook = self._plugins.hook.pytest_warning_recorded
                hook.call_historic(kwargs={"warning_message": message, **where})

    def say(self, text: str) -> None:
        capture = self._plugins.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(f"\n{text}", file=sys.stderr, flush=True)

    def take_over(self, last: pytest.TestReport | None) -> None:
        """Write the session's summary from this rank, and tear nothing down."""
        self._unmute()
        for plugin, logfile in self._junit.items():
            plugin.logfile = logfile
        if last:
            self._plugins.hook.pytest_runtest_logreport(report=last)
        runner = self._plugins.get_plugin("runner")
        finish = self._plugins.subset_hook_caller("pytest_sessionfinish", [runner])
        finish(session=self._session, exitstatus=pytest.ExitCode.TESTS_FAILED)
