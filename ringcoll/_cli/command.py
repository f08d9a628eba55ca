"""What every command does with its arguments and its errors."""

import argparse
import sys
from collections.abc import Sequence

from ringcoll._errors import RingError

_BORROWED_FLAGS = ("--mpi-args", "--mpi-global-args", "--mpi-local-args")


def run_command(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Call the `main` among the parser's defaults."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    options = parser.parse_args(_attach_borrowed_flags(words), argparse.Namespace(words=words))
    try:
        return int(options.main(options))
    except (RingError, ValueError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1


def _attach_borrowed_flags(words: list[str]) -> list[str]:
    """argparse would take the value in `--mpi-args -v` for one of its own flags."""
    attached = list(words)
    for at in reversed(range(len(words) - 1)):
        if (
            words[at] in _BORROWED_FLAGS
            and words[at + 1].startswith("-")
            and "--" not in words[:at]
        ):
            attached[at : at + 2] = [f"{words[at]}={words[at + 1]}"]
    return attached
