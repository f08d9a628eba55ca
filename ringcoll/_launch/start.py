"""`start.py MODULE WORD...`: what mpiexec really starts. It calls `main` in a module beside it.

Those modules use only the standard library, so that they start at once.
"""

import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from urllib.parse import quote, unquote

# Intel MPI's mpiexec crashes with about 1,000, so beyond this number words share arguments.
_MOST_ARGUMENTS = 200
_JOINT = "^"


def command(module: str, words: Iterable[str]) -> list[str]:
    protected = list(map(_protect, words))
    step = len(protected) // _MOST_ARGUMENTS + 1
    arguments = (_JOINT.join(protected[at : at + step]) for at in range(0, len(protected), step))
    return [sys.executable, "-I", "-S", __file__, module, *arguments]


def _protect(word: str) -> str:
    """mpiexec would read ':' as the start of another program, and may drop quotes and blanks."""
    return quote(word, safe="/=,@+", errors="surrogateescape") or "%00"


def _restore(word: str) -> str:
    return "" if word == "%00" else unquote(word, errors="surrogateescape")


def _main(module: str, *arguments: str) -> int:
    words = [_restore(word) for argument in arguments for word in argument.split(_JOINT)]
    # Empty packages, because the real ones import NumPy.
    folder = os.path.dirname(__file__)
    for name, path in (("ringcoll", os.path.dirname(folder)), ("ringcoll._launch", folder)):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [path]
    return int(importlib.import_module(f"ringcoll._launch.{module}").main(words))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
