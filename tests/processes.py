"""Runs a function in forked processes, which no launcher has started."""

import multiprocessing
import warnings
from contextlib import suppress
from multiprocessing.connection import wait

LIMIT_SECONDS = 60
KILLED = "killed"


class Child:
    def __init__(self, function, *args):
        context = multiprocessing.get_context("fork")
        self._reader, writer = context.Pipe(False)
        self.process = context.Process(target=self._main, args=(writer, function, args))
        with warnings.catch_warnings(action="ignore"):  # that earlier tests have left threads
            self.process.start()

    @staticmethod
    def _main(writer, function, args):
        try:
            writer.send(function(*args))
        except Exception as error:
            writer.send(error)

    def outcome(self):
        """What the function returned or raised, or KILLED."""
        try:
            assert wait([self._reader, self.process.sentinel], LIMIT_SECONDS), "it hangs"
            with suppress(EOFError):
                if self._reader.poll():
                    outcome = self._reader.recv()
                    self.process.join(LIMIT_SECONDS)
                    return outcome
            return KILLED
        finally:
            self.process.kill()
            self.process.join()


def outcomes(function, arguments):
    """Each argument is one process's."""
    children = [Child(function, each) for each in arguments]
    try:
        return [child.outcome() for child in children]
    finally:
        for child in children:
            child.process.kill()
