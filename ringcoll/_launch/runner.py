"""Runs a Python program as `python -m mpi4py` does: one that fails aborts the job.

Otherwise it would wait in MPI_Finalize, for ranks that may be waiting for it. But a rank that calls
`sys.exit` after a signal should wait there, because the others may still be saving their work. It
tells the launcher, which limits the wait.
"""

import os
import select
import sys

# The descriptor and inode of a socket to the wrapper, readable once the rank has had a signal.
SIGNALLED_VARIABLE = "RINGCOLL_SIGNALLED_FD"
_WRAPPER_SECONDS = 0.25  # the wrapper may be slower to handle the signal than the rank


def _leave_to_launcher(code: object) -> bool:
    """False if the rank has had no signal."""
    status = code % 256 if isinstance(code, int) else 1
    try:
        wrapper, inode = map(int, os.environ[SIGNALLED_VARIABLE].split(","))
        if os.fstat(wrapper).st_ino != inode:  # the program has closed it
            return False
        signalled = select.select([wrapper], [], [], _WRAPPER_SECONDS)[0]
        return bool(signalled and os.write(wrapper, bytes([status])))
    except (KeyError, OSError):
        return False


def main() -> None:
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd()
    from mpi4py.run import run_command_line, set_abort_status

    rank_pid = os.getpid()  # a forked child's status is not the rank's
    try:
        run_command_line()
    except SystemExit as request:
        if request.code and (os.getpid() != rank_pid or not _leave_to_launcher(request.code)):
            set_abort_status(request)
        raise
    except BaseException as error:
        set_abort_status(error if isinstance(error, KeyboardInterrupt) else 1)
        raise


if __name__ == "__main__":
    main()
