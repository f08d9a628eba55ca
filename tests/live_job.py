"""A launcher that a test watches, types to and signals while it runs."""

import os
import select
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from launching import RINGCOLL, ROOT
from soak_faults import processes_marked

RUN = (*RINGCOLL, "run")
RUN_ELSEWHERE = (sys.executable, ROOT / "tests/programs/launcher_elsewhere.py", "run")
HOROVODRUN, POPRUN = (Path(sys.executable).with_name(name) for name in ("horovodrun", "poprun"))
LIMIT_SECONDS = 90


class LiveJob:
    def __init__(self, process, mark):
        self.process, self._mark = process, mark
        self.output = bytearray()
        self._deadline = time.monotonic() + LIMIT_SECONDS

    def expect(self, text, count=1):
        while self.output.count(text.encode()) < count:
            assert self._read(), f"ended without {text!r}: {self.output[-2000:]}"

    def _read(self):
        left = max(self._deadline - time.monotonic(), 0)
        assert select.select([self.process.stdout], [], [], left)[0], self.output[-2000:]
        data = self.process.stdout.read(1 << 20)
        self.output += data
        return data

    def type(self, text):
        self.process.stdin.write(text.encode())

    def processes(self):
        return processes_marked(self._mark)

    def signal_launcher(self, number):
        self.process.send_signal(number)

    def signal_group(self, number):
        os.killpg(self.process.pid, number)

    def signal_every_process(self, number):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait_until(self, condition):
        while not condition():
            assert time.monotonic() < self._deadline, self.output[-2000:]
            time.sleep(0.05)

    def finish(self):
        """The launcher's status, once nothing of the job is left."""
        while not self.process.stdout.closed and self._read():
            pass
        self.wait_until(lambda: self.process.poll() is not None and not self.processes())
        return self.process.returncode


@contextmanager
def live_job(*command, variables=None, **streams):
    """stderr joins stdout, unless `streams` says otherwise."""
    mark = uuid.uuid4().hex
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    environment = os.environ | {"MARK": mark} | (variables or {})
    with subprocess.Popen(
        command, bufsize=0, env=environment, process_group=0, **pipes | streams
    ) as process:
        job = LiveJob(process, mark)
        try:
            yield job
        finally:
            job.signal_every_process(signal.SIGKILL)


def python(code, *arguments):
    return sys.executable, "-c", code, *arguments


def side_by_side(function, *cases):
    """For jobs that mostly wait."""
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda case: function(*case), cases))
