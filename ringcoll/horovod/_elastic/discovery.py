"""Runs the host discovery script, again and again."""

import errno
import os
import shlex
from collections import Counter
from collections.abc import Callable

from ringcoll._front import awake_seconds
from ringcoll._launch.hosts import Host, parse_lines
from ringcoll.horovod._elastic.errand import Errand

_PAUSE_SECONDS, _LIMIT_SECONDS = 1.0, 60.0


class Discovery:
    """A failure raises ValueError at first. Later it is reported, and the last list stands."""

    def __init__(self, script: str, slots: int | None, say: Callable[[str], None]) -> None:
        self.hosts: dict[str, int] = {}
        self.fresh = False  # whether the script has answered since `refresh`
        self._script, self._slots, self._say = script, slots, say
        self._errand: Errand | None = None
        self._due = 0.0
        self._has_worked = False
        self._trouble = ""

    def refresh(self) -> None:
        self.close()
        self.fresh, self._due = False, 0.0

    def poll(self) -> None:
        try:
            if not self._errand and awake_seconds() >= self._due:
                self._errand = self._start()
            if not (result := self._errand.poll() if self._errand else None):
                return
            if result.failure:
                raise ValueError(result.failure)
            self.hosts = self._count_slots(parse_lines(result.output, "its output"))
            self._has_worked, self._trouble = True, ""
        except (OSError, ValueError) as error:
            trouble = f"the host discovery script {self._script!r} failed: {error}"
            if not self._has_worked:
                raise ValueError(trouble) from None
            if trouble != self._trouble:
                self._say(f"{trouble}; keeping the hosts that it last named")
            self._trouble = trouble
        self._errand, self.fresh, self._due = None, True, awake_seconds() + _PAUSE_SECONDS

    def close(self) -> None:
        if self._errand:
            self._errand.close()
        self._errand = None

    def _count_slots(self, hosts: list[Host]) -> dict[str, int]:
        """A count holds once, however often it is printed. Without one, each line is a slot."""
        lines = Counter(host.name for host in hosts)
        counts = {
            name: (self._slots or lines[name]) if slots is None else slots for name, slots in hosts
        }
        return {name: slots for name, slots in counts.items() if slots}

    def _start(self) -> Errand:
        """The script is a file's path, or else a command with its arguments."""
        is_file = os.path.isfile(self._script)
        command = [os.path.abspath(self._script)] if is_file else shlex.split(self._script)
        if not command:
            raise ValueError("its name is empty")
        try:
            return Errand(command, _LIMIT_SECONDS)
        except OSError as error:
            if error.errno == errno.ENOEXEC:  # no #! line, which a shell would forgive
                return Errand(["/bin/sh", *command], _LIMIT_SECONDS)
            if error.errno == errno.ENOENT and is_file:
                raise ValueError("its #! line names no program, or ends in CRLF") from None
            raise
