"""Runs a Python program as `python` does, but one that fails aborts the job.

Otherwise it would wait in MPI_Finalize, for ranks that may be waiting for it. Before it aborts, it
tells the launcher and lets the others save their work. A rank that calls `sys.exit` after a signal
does not abort, because the others have had that signal too.

This is run by its path, in any Python, so it imports nothing of ringcoll's.
"""

import atexit
import builtins
import os
import pkgutil
import runpy
import select
import signal
import sys
from contextlib import suppress
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType
from typing import Any

# The descriptor and inode of a socket to the wrapper, which writes the number of each signal.
WRAPPER_VARIABLE = "RINGCOLL_WRAPPER_FD"
# From the launcher: the others have saved, so the job may end. Programs ignore it by default.
RELEASE = signal.SIGURG
_WRAPPER_SECONDS = 0.25  # the wrapper may be slower to handle a signal than the rank

_rank_pid = os.getpid()
_status, _aborts = 0, False


def main(words: list[str]) -> None:
    """`words` are Python's own: a script, `-m MODULE`, `-c CODE` or `-`, and then arguments."""
    global _status, _aborts
    try:
        _run(*words)
    except SystemExit as request:
        _status = (
            request.code % 256 if isinstance(request.code, int) else int(request.code is not None)
        )
        _aborts = bool(_status) and not _had_a_signal()
        raise
    except BaseException as error:
        _status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        _aborts = True
        _show_only_programs_frames(error.__traceback__)
        raise
    finally:
        if _aborts and "mpi4py.MPI" in sys.modules:
            from mpi4py.run import set_abort_status

            set_abort_status(_status)


def _run(first: str, *rest: str) -> None:
    # It stays in sys.modules, so its globals last until the interpreter ends.
    module: Any = ModuleType("__main__")
    module.__builtins__, module.__loader__ = builtins, BuiltinImporter
    if sys.version_info < (3, 14):
        module.__annotations__ = {}
    sys.modules["__main__"] = module
    sys.argv[:] = [first, *rest[first in ("-m", "-c") :]]
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]  # what `python -m` calls
    path = os.path.join(os.getcwd(), "" if first == "." else first).rstrip(os.sep)
    if first == "-m":
        _search_first(os.getcwd())
        run_module(rest[0])
    elif first in ("-c", "-"):
        _search_first("")
        source, name = (rest[0], "<string>") if first == "-c" else (sys.stdin.read(), "<stdin>")
        exec(compile(source, name, "exec"), vars(module))
    elif pkgutil.get_importer(path):  # a folder or a zip file
        sys.path[: not sys.flags.safe_path] = [path]
        run_module("__main__", alter_argv=False)
    else:
        _search_first(os.path.dirname(os.path.realpath(path)))
        _run_file(path, module)


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _run_file(path: str, module: Any) -> None:
    is_compiled = path.endswith(".pyc")
    loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
    module.__file__, module.__cached__, module.__loader__ = path, None, loader
    try:
        source = loader.get_data(path)
    except OSError as error:
        reason = f"[Errno {error.errno}] {error.strerror}"
        print(f"{sys.orig_argv[0]}: can't open file {path!r}: {reason}", file=sys.stderr)
        sys.exit(2)
    code: Any = loader.get_code("__main__") if is_compiled else compile(source, path, "exec")
    exec(code, vars(module))


def _show_only_programs_frames(frames: TracebackType | None) -> None:
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    hook = sys.excepthook
    sys.excepthook = lambda kind, error, _: hook(kind, error.with_traceback(frames), frames)


def _wrapper() -> int | None:
    """None under another launcher, in a forked child, or if the program has closed the socket."""
    with suppress(KeyError, OSError):
        descriptor, inode = map(int, os.environ[WRAPPER_VARIABLE].split(","))
        if os.getpid() == _rank_pid and os.fstat(descriptor).st_ino == inode:
            return descriptor
    return None


def _had_a_signal() -> bool:
    if (wrapper := _wrapper()) is None:
        return False
    poller = select.poll()
    poller.register(wrapper, select.POLLIN)
    return bool(poller.poll(_WRAPPER_SECONDS * 1000))


def _report_exit() -> None:
    if (wrapper := _wrapper()) is not None:
        with suppress(OSError, KeyboardInterrupt):
            os.write(wrapper, bytes([_status, _aborts]))
            while _aborts and os.read(wrapper, 1) not in (b"", bytes([RELEASE])):
                pass


if __name__ == "__main__":
    atexit.register(_report_exit)  # first, so that it runs after all of the program's
    main(sys.argv[1:])
