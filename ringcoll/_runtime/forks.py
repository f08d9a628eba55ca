"""How a rank's forked child exits: with its own status, and before mpi4py can finalize MPI."""

import atexit
import dis
import os
import sys
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn


def exit_without_finalizing() -> None:
    """Exit handlers are not told the status, so the outermost frame is traced for a SystemExit."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if any(frame.f_globals.get("__name__") == "multiprocessing.popen_fork" for frame in frames):
        return  # it ends the child with os._exit, and tracing would slow its workers
    outermost, real_exit = frames[-1], sys.exit
    code: object = 1

    def trace(frame: FrameType, event: str, detail: Any) -> Any:
        nonlocal code
        if event == "exception" and isinstance(detail[1], SystemExit):
            code = detail[1].code
        return trace

    def note_exit(status: Any = None) -> NoReturn:
        """Tracing ends if the program starts its own, or a signal handler raises in a tracer."""
        nonlocal code
        code = status
        real_exit(status)

    def exit_now() -> None:
        flush_output()
        returned = dis.opname[outermost.f_code.co_code[outermost.f_lasti]].startswith("RETURN")
        status = 1 if hasattr(sys, "last_value") else 0 if returned or code is None else code
        os._exit(status % 256 if isinstance(status, int) else 1)

    atexit.register(exit_now)
    sys.exit, outermost.f_trace, outermost.f_trace_lines = note_exit, trace, False
    sys.settrace(lambda *_: None)  # without which no frame is traced


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
