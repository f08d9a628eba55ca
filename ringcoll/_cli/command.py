"""What every command does with its arguments and its errors."""

import argparse
import sys
from collections.abc import Sequence

from ringcoll._errors import RingError

_BORROWED_FLAGS = ("--mpi-args", "--mpi-global-args", "--mpi-local-args")


def run_command(parser: argparse.ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Call the `main` among the parser's defaults."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    groups = _group_borrowed_flags(words)
    options = parser.parse_args(list(map("=".join, groups)), argparse.Namespace(words=words))
    if command := getattr(options, "command", None):  # whose words are not ours to regroup
        options.command = [word for group in groups[-len(command) :] for word in group]
    try:
        return int(options.main(options))
    except (RingError, ValueError, OSError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1


def _group_borrowed_flags(words: list[str]) -> list[list[str]]:
    """argparse would take the value in `--mpi-args -v` for one of its own flags."""
    groups: list[list[str]] = []
    for word in words:
        if groups and groups[-1][-1] in _BORROWED_FLAGS:
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups
