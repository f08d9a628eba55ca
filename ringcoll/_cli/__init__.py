"""The `ringcoll` command."""

import argparse
from collections.abc import Sequence

import ringcoll
from ringcoll._cli import bench, doctor, exec, run, torchrun
from ringcoll._cli.command import run_command


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ringcoll", description=ringcoll.__doc__)
    parser.add_argument("--version", action="version", version=ringcoll.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, torchrun, exec, doctor, bench):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        command.set_defaults(main=module.main)
        module.add_arguments(command)
    return run_command(parser, arguments)
