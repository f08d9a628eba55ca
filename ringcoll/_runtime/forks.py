"""How a rank's forked child exits: with its own status, and before mpi4py can finalize MPI."""

import atexit
import dis
import os
import sys
import traceback
from contextlib import suppress
from types import FrameType
from typing import Any


def exit_without_finalizing() -> None:
    """Exit handlers are not told the status, so the outermost frame is traced for it."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if any(frame.f_globals.get("__name__") == "multiprocessing.popen_fork" for frame in frames):
        return  # it ends the child with os._exit, and tracing would slow its workers
    code: object = None

    def trace(frame: FrameType, event: str, detail: Any) -> Any:
        nonlocal code
        if event == "exception":
            code = detail[1].code if isinstance(detail[1], SystemExit) else code
        elif dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            code = None  # the program caught it
        return trace

    def exit_now() -> None:
        flush_output()
        status = 1 if hasattr(sys, "last_value") else 0 if code is None else code
        os._exit(status % 256 if isinstance(status, int) else 1)

    atexit.register(exit_now)
    frames[-1].f_trace, frames[-1].f_trace_lines = trace, False
    sys.settrace(lambda *_: None)  # without which no frame is traced


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
