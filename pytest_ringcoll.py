"""The entry point of ringcoll's pytest plugin, which is in ringcoll/_pytest/.

pytest loads this in every project. It stands outside the package so that it imports nothing of
ringcoll, NumPy or MPI until it knows that a launcher's ranks run tests that use ringcoll.
"""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

_RANK_VARIABLES = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
_IMPORTS_RINGCOLL = re.compile(
    rb"""(^[ \t>]*(import|from)[ \t]+|importorskip\(["'])ringcoll\b""", re.MULTILINE
)
_NAME = "ringcoll-ranks"
# Under a pytest before 8 it has no hooks.
_IS_SUPPORTED = hasattr(pytest, "Directory")
_outermost: Callable[[Callable[..., Any]], object] = (
    pytest.hookimpl(wrapper=True, tryfirst=True) if _IS_SUPPORTED else lambda _: None
)


class _Launched:
    """For a process that a launcher started. It stands in for the terminal on all ranks but the
    first, and holds the output back: only collection shows whether they report for themselves."""

    def __init__(self, config: pytest.Config, rank: int) -> None:
        self._sources: set[Path] = set()
        self._errors: list[pytest.CollectReport] = []
        self._held: list[str] = []
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        self._writer: Any = config.get_terminal_writer() if rank and reporter else None
        if self._writer:
            self._terminal, self._writer._file = self._writer._file, self

    def write(self, text: str) -> None:
        if threading.current_thread() is threading.main_thread():
            self._held.append(text)
        else:  # such as pytest-timeout's last words
            self._terminal.write(text)

    def flush(self) -> None:
        self._terminal.flush()

    def release(self, with_held: bool = False) -> None:
        if self._writer:
            self._writer._file, self._writer = self._terminal, None
            self._terminal.write("".join(self._held * with_held))

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.File):
            self._sources.add(collector.path)
        elif isinstance(collector, pytest.Directory):
            self._sources.add(collector.path / "conftest.py")

    @_outermost
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, Any]:
        try:
            return (yield)
        finally:
            plugin = None
            try:
                is_worker = hasattr(session.config, "workerinput")  # of pytest-xdist
                if not (is_worker or session.config.pluginmanager.has_plugin("dsession")):
                    plugin = self._start(session)
            finally:
                if not plugin:
                    self.release(with_held=True)
            if plugin:
                session.config.pluginmanager.register(plugin, _NAME)
                plugin.compare_collections(self._errors.copy())

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors.append(report)

    def _start(self, session: pytest.Session) -> Any:
        # A test may import it only when it runs.
        if "ringcoll" not in sys.modules and not any(map(_imports_ringcoll, self._sources)):
            return None
        from ringcoll._pytest.plugin import start

        return start(session, bool(self._errors), self.release)


def _imports_ringcoll(path: Path) -> bool:
    with suppress(OSError):
        return bool(_IMPORTS_RINGCOLL.search(path.read_bytes()))
    return False


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    rank = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "")
    if _IS_SUPPORTED and rank.isdecimal():
        session.config.pluginmanager.register(_Launched(session.config, int(rank)))


def pytest_runtest_setup(item: pytest.Item) -> None:
    """From here it runs after the marks and conftest files have had their say, and before pytest
    sets up any fixture."""
    if plugin := item.config.pluginmanager.get_plugin(_NAME):
        plugin.before_fixtures()


@_outermost
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, Any, Any]:
    status = pytest.ExitCode.USAGE_ERROR
    try:
        status = yield
    finally:
        if plugin := config.pluginmanager.get_plugin(_NAME):
            status = plugin.finish(status)
    return status
