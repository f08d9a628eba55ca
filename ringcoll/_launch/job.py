"""A running mpiexec, and the frames that come from its ranks."""

import os
import signal
import subprocess
from collections.abc import Mapping
from typing import Any, NamedTuple

from ringcoll._launch import start
from ringcoll._launch.frames import Decoder, Frame
from ringcoll._launch.processes import (
    FORWARDED,
    dying_with_parent,
    kill_helpers,
    ready,
)
from ringcoll._launch.relay import PIPE_VARIABLE, pipe_address

# mpiexec needs SIGALRM for its own time limit.
_BLOCKED = set(FORWARDED) - {signal.SIGALRM}


class Starter(NamedTuple):
    """How to run something on each of the job's ranks."""

    mpiexec: list[str]  # the command, up to the program
    environment: Mapping[str, str]
    ranks: int

    def command(self, module: str, words: list[str]) -> list[str]:
        return [*self.mpiexec, *start.command(module, words)]

    def start(
        self, module: str, words: list[str], variables: dict[str, str], **streams: Any
    ) -> subprocess.Popen[bytes]:
        die_with_parent = dying_with_parent()

        def prepare() -> None:
            die_with_parent()
            signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)

        environment = {**self.environment, **variables}
        return subprocess.Popen(
            self.command(module, words), env=environment, preexec_fn=prepare, **streams
        )

    def close(self) -> None:
        kill_helpers(self.environment)


class Job:
    """Frames from this host come through a pipe of their own, and the others through mpiexec."""

    def __init__(self, starter: Starter, program: list[str]) -> None:
        self._local, local_input = os.pipe()
        self._local_input: int | None = local_input  # held while more ranks may open it
        self.mpiexec = starter.start(
            "rank",
            program,
            {PIPE_VARIABLE: pipe_address(self._local)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        assert self.mpiexec.stdout and self.mpiexec.stderr
        pipes = self._local, self.mpiexec.stdout.fileno(), self.mpiexec.stderr.fileno()
        self._decoders = {pipe: Decoder() for pipe in pipes}

    def wait(self, seconds: float) -> list[int]:
        """The pipes that can be read."""
        if self._local_input is not None and self.mpiexec.poll() is not None:
            os.close(self._local_input)
            self._local_input = None
        return ready(self._decoders, seconds)

    def read(self, pipe: int) -> tuple[list[Frame], bytes]:
        """Frames, and mpiexec's own words."""
        if data := os.read(pipe, 1 << 16):
            return self._decoders[pipe].feed(data)
        return [], self._decoders.pop(pipe).unfinished

    @property
    def over(self) -> bool:
        """Not until mpiexec's pipes close: an ssh that it started may hold them for ever."""
        return self._local not in self._decoders and not self.wait(0)

    def close(self) -> None:
        with self.mpiexec:
            self.mpiexec.kill()
        os.close(self._local)
        if self._local_input is not None:
            os.close(self._local_input)
