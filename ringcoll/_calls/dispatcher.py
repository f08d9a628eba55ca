"""Lets one call at a time into a ring. csrc/py_dispatcher.c is the twin."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from ringcoll._calls.describe import Arguments
from ringcoll._calls.functions import Function
from ringcoll._calls.run import Outcome, Runner
from ringcoll._runtime.float_mode import in_default_float_mode


class Dispatcher:
    """`in_order` waits for the earlier calls, and then comes back through `enter`.

    Whatever it or the runner raises has cut a call short on this rank alone, and goes to `abandon`.
    """

    inside = 0  # the thread that is in a call
    calls = 0
    function: Function | None = None
    name: Any = None

    def __init__(
        self,
        in_order: Callable[[Arguments], Outcome],
        abandon: Callable[[BaseException], None],
        runner: Runner,
    ) -> None:
        self._in_order, self._abandon, self._runner = in_order, abandon, runner
        self._failure: BaseException | None = None  # until `abandon` has had it undisturbed

    def call(self, function: Function, x: Any, out: Any, name: Any, /, **options: Any) -> Any:
        try:
            result, error = self._in_order(Arguments(function, x, out, name, options))
        except BaseException as failure:
            try:
                self._abandon(failure)
            except BaseException:
                self._failure = failure
                raise
            raise
        try:
            if error is not None:
                raise error
            return result
        finally:
            del error  # whose traceback has this frame, and would keep the arguments alive

    def enter(self, function: Function, x: Any, out: Any, name: Any, /, **options: Any) -> Any:
        thread = get_ident()
        try:
            self.inside, self.function, self.name = thread, function, name
            self.calls += 1
            self._report_failure()
            arguments = Arguments(function, x, out, name, options)
            result, error = in_default_float_mode(self._runner.run, arguments)
        except BaseException as failure:
            self._failure = self._failure or failure
            self._report_failure()
            raise
        finally:
            self.inside = 0
        try:
            if error is not None:
                raise error
            return result
        finally:
            del error  # as in `call`

    def _report_failure(self) -> None:
        if self._failure is not None:
            self._abandon(self._failure)
            self._failure = None
