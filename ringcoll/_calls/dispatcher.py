"""Lets one call at a time into a ring. csrc/py_dispatcher.c is the twin, and adds a cache."""

from collections.abc import Callable
from threading import get_ident
from typing import Any

from ringcoll._calls.executor import Outcome, Perform
from ringcoll._calls.options import Function
from ringcoll._runtime.float_mode import in_default_float_mode

InOrder = Callable[[Function, Any, Any, Any, dict[str, Any]], Outcome]


class Dispatcher:
    """`in_order` waits for the earlier calls, and then comes back through `enter`.

    Whatever it or `perform` raises has cut a call short on this rank alone, and goes to `abandon`.
    """

    inside = 0  # the thread that is in a call
    calls = 0
    function: Function | None = None
    name: Any = None

    def __init__(
        self, in_order: InOrder, perform: Perform, abandon: Callable[[BaseException], None]
    ) -> None:
        self._in_order, self._perform, self._abandon = in_order, perform, abandon
        self._failure: BaseException | None = None  # until `abandon` has had it undisturbed

    def call(self, function: Function, x: Any, out: Any, name: Any, /, **options: Any) -> Any:
        try:
            result, error, _ = self._in_order(function, x, out, name, options)
        except BaseException as failure:
            try:
                self._abandon(failure)
            except BaseException:
                self._failure = failure
                raise
            raise
        if error is not None:
            raise error
        return result

    def enter(self, function: Function, x: Any, out: Any, name: Any, /, **options: Any) -> Any:
        thread = get_ident()
        try:
            self.inside, self.function, self.name = thread, function, name
            self.calls += 1
            self._report_failure()
            arguments = function, x, out, name, options, False
            result, error, _ = in_default_float_mode(self._perform, *arguments)
        except BaseException as failure:
            self._failure = self._failure or failure
            self._report_failure()
            raise
        finally:
            self.inside = 0
        if error is not None:
            raise error
        return result

    def clear(self) -> None:
        """There is no cache here."""

    def _report_failure(self) -> None:
        if self._failure is not None:
            self._abandon(self._failure)
            self._failure = None
