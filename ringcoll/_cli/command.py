"""What every command does with its arguments and its errors."""

import argparse
import signal
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from ringcoll._errors import RingError

_BORROWED_FLAGS = ("--mpi-args", "--binding-args", "--mpi-global-args", "--mpi-local-args")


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
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _group_borrowed_flags(words: list[str]) -> list[list[str]]:
    """argparse would take the value in `--mpi-args -v` for one of its own flags."""
    groups: list[list[str]] = []
    for word in words:
        if groups and groups[-1][-1] in _BORROWED_FLAGS:
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


class Idle(NamedTuple):
    """Another launcher's flags that have no effect here, separated by white space."""

    switches: str
    valued: str


class _NoteIdle(argparse.Action):
    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        options.idle_flags = [*options.idle_flags, flag]


def add_idle_flags(parser: argparse.ArgumentParser, idle: Idle) -> None:
    parser.set_defaults(idle_flags=[])
    for flags, values in ((idle.switches, 0), (idle.valued, 1)):
        for flag in flags.split():
            parser.add_argument(flag, action=_NoteIdle, nargs=values, help=argparse.SUPPRESS)


def note_idle_flags(program: str, options: argparse.Namespace) -> None:
    if options.idle_flags:
        flags = ", ".join(dict.fromkeys(options.idle_flags))
        print(f"{program}: note: these have no effect in ringcoll: {flags}", file=sys.stderr)
