"""Lets `horovod.x` be the very module `ringcoll.horovod.x`, so that the two share their state."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name.startswith(self._prefix) and importlib.util.find_spec(f"ringcoll.{name}"):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        _replace(module.__name__)


def _replace(name: str) -> None:
    sys.modules[name] = importlib.import_module(f"ringcoll.{name}")


def alias(package: str) -> None:
    sys.meta_path.insert(0, _Alias(package))
    _replace(package)
