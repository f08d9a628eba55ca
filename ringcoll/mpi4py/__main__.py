"""Run a program as `python -m mpi4py` does, with ringcoll behind MPI.COMM_WORLD's collectives."""

import argparse
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any

from ringcoll._launch import runner
from ringcoll._transport.mpi.departures import after_leaving, notice_finalize
from ringcoll._transport.mpi.library import world_of
from ringcoll.mpi4py._classes import wrap_world
from ringcoll.mpi4py._report import print_report, start_counting, stop_counting

_MPI = "mpi4py.MPI"
_has_failed = False  # then the other ranks may be waiting for this one


class _AfterImport:
    """The program imports MPI itself, because it may first set mpi4py's options."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action, self._is_finding = action, False

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _MPI or self._is_finding:
            return None
        try:
            self._is_finding = True
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec:
            spec.loader.exec_module = partial(self._execute, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        self._action(module)


def _take_over(reports: bool, mpi: Any) -> None:
    wrap_world(mpi)
    finalize = mpi.Finalize

    def leave_and_finalize() -> None:
        notice_finalize()
        finalize()

    mpi.Finalize = leave_and_finalize
    if reports:
        start_counting(mpi)
        after_leaving.append(partial(_report, mpi))


def _report(mpi: Any, may_wait: bool) -> None:
    stop_counting(mpi)
    if may_wait and not _has_failed:
        print_report(world_of(mpi))


def _main() -> None:
    global _has_failed
    parser = argparse.ArgumentParser(
        prog="python -m ringcoll.mpi4py",
        usage="%(prog)s [--report] (SCRIPT | -m MODULE | -c CODE | -) [ARGUMENT ...]",
        description=__doc__,
        allow_abbrev=False,
    )
    parser.add_argument("--report", action="store_true", help="sum up the collectives at the end")
    words = sys.argv[1:]
    is_own = [word.startswith("-") and word not in ("-m", "-c", "-") for word in words]
    first = [*is_own, False].index(False)
    options, command = parser.parse_args(words[:first]), words[first:]
    if command in ([], ["-m"], ["-c"]):
        parser.error("there is no script, module or code to run")
    if _MPI in sys.modules:
        _take_over(options.report, sys.modules[_MPI])
    else:
        sys.meta_path.insert(0, _AfterImport(partial(_take_over, options.report)))
    try:
        runner.main(command)
    except BaseException as error:
        _has_failed = not isinstance(error, SystemExit) or bool(error.code)
        raise


if __name__ == "__main__":
    _main()
