"""A short command that runs beside the job, and is never waited for."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from ringcoll._front import awake_seconds
from ringcoll._launch.processes import dying_with_parent, kill_helpers


class Result(NamedTuple):
    output: str
    failure: str | None


class Errand:
    def __init__(
        self, command: list[str], seconds: float, environment: Mapping[str, str] | None = None
    ) -> None:
        """An `environment` is a `Starter`'s, for a command that is mpiexec."""
        self._seconds, self._started, self._environment = seconds, awake_seconds(), environment
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
            env=environment,
            start_new_session=True,
            preexec_fn=dying_with_parent(),
        )

    def poll(self) -> Result | None:
        """None while it runs. With the result, it is closed."""
        status = self._process.poll()
        if status is None and awake_seconds() - self._started < self._seconds:
            return None
        texts = []
        for file in self._files:
            file.seek(0)
            texts.append(file.read().decode("utf-8-sig", "replace"))
        self.close()
        output, errors = texts
        how = f"took over {self._seconds:g} s" if status is None else f"ended with status {status}"
        # ssh names the cause first, and Python last. Open MPI puts rules around its messages.
        lines = [line.strip() for line in errors.splitlines() if line.strip("- ")]
        cause = " ... ".join(dict.fromkeys(lines[:1] + lines[-1:]))
        failure = f"it {how}: {cause}" if cause else f"it {how}"
        return Result(output, None if status == 0 else failure)

    def close(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            if self._environment:
                kill_helpers(self._environment)
        for file in self._files:
            file.close()
