"""Run any command so that its processes get ringcoll when they ask torch for Gloo."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

from ringcoll._runtime.launcher import EXEC_VARIABLE

_STARTUP = Path(__file__).parent.parent / "torch" / "_startup"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help = "such as `torchrun ...`, `accelerate launch ...` or `python train.py`"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=help)


def main(options: argparse.Namespace) -> int:
    """This process becomes the command, so signals, streams and the status are the command's."""
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise ValueError("there is no command to run")
    if command[0].endswith(".py") and os.path.exists(command[0]) and not shutil.which(command[0]):
        command = [sys.executable, *command]
    paths = filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths), EXEC_VARIABLE: "1"}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        print(f"ringcoll: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
