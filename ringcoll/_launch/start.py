"""`start.py MODULE WORD...`: what mpiexec really starts. It calls `main` in a module beside it.

Those modules use only the standard library, so that they start at once.
"""

import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from urllib.parse import quote, unquote


def command(module: str, words: Iterable[str]) -> list[str]:
    return [sys.executable, "-I", "-S", __file__, module, *map(_protect, words)]


def _protect(word: str) -> str:
    """mpiexec would read ':' as the start of another program, and may drop quotes and blanks."""
    return quote(word, safe="/=,@+", errors="surrogateescape") or "%00"


def _restore(word: str) -> str:
    return "" if word == "%00" else unquote(word, errors="surrogateescape")


def _main(module: str, *words: str) -> int:
    # Empty packages, because the real ones import NumPy.
    folder = os.path.dirname(__file__)
    for name, path in (("ringcoll", os.path.dirname(folder)), ("ringcoll._launch", folder)):
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [path]
    return int(importlib.import_module(f"ringcoll._launch.{module}").main([*map(_restore, words)]))


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
