"""`rank.py COUNTS WORD...`: sets what differs between the ranks, and becomes the command.

It uses only the standard library, so that it starts at once.
"""

import os
import signal
import sys
from string import Template


def command(counts: list[int], program: list[str]) -> list[str]:
    """`counts` are the hosts' numbers of ranks."""
    return [sys.executable, "-I", "-S", __file__, ",".join(map(str, counts)), *program]


def _main(counts: str, *program: str) -> None:
    hosts = [host for host, count in enumerate(counts.split(",")) for _ in range(int(count))]
    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    paths = os.path.join(package, "torch", "_startup"), os.environ.get("PYTHONPATH")
    os.environ.update(
        GROUP_RANK=str(hosts[int(os.environ["RANK"])]),
        ROLE_RANK=os.environ["RANK"],
        PYTHONPATH=os.pathsep.join(filter(None, paths)),
        # sitecustomize.py takes these two from here.
        _RINGCOLL_STORE_PORT=os.environ["MASTER_PORT"],
        TORCHELASTIC_USE_AGENT_STORE="False",
    )
    # torchrun's one macro.
    local_rank = os.environ["LOCAL_RANK"]
    arguments = [Template(word).safe_substitute(local_rank=local_rank) for word in program[1:]]
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(program[0], [program[0], *arguments])
    except OSError as error:
        print(f"cannot run {program[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    _main(*sys.argv[1:])
