"""Runs a Python program as `python -m mpi4py` does: one that fails aborts the job.

Otherwise it would wait in MPI_Finalize, for ranks that may be waiting for it. But a rank that calls
`sys.exit` after a signal should wait there, because the others may still be saving their work.
"""

import os
import select
import sys

# A file descriptor that is readable once the rank has had a signal.
SIGNALLED_VARIABLE = "RINGCOLL_SIGNALLED_FD"
_WRAPPER_SECONDS = 0.25  # the wrapper may be slower to handle the signal than the rank


def _signalled() -> bool:
    try:
        pipe = int(os.environ[SIGNALLED_VARIABLE])
        return bool(select.select([pipe], [], [], _WRAPPER_SECONDS)[0])
    except (KeyError, OSError):
        return False


def _main() -> None:
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()
    from mpi4py.run import run_command_line, set_abort_status

    try:
        run_command_line()
    except SystemExit as request:
        if request.code and not _signalled():
            set_abort_status(request)
        raise
    except BaseException as error:
        set_abort_status(error if isinstance(error, KeyboardInterrupt) else 1)
        raise


if __name__ == "__main__":
    _main()
