"""Keeps torch.compile out of ringcoll's code, so that a call is a graph break and runs as usual."""

import sys


class _Finder:
    """It finds nothing. torch imports its compiler late, and this is how to hear of that."""

    _done = False

    def find_spec(self, *_: object) -> None:
        rules = sys.modules.get("torch._dynamo.trace_rules")
        if not self._done and (skip_package := getattr(rules, "add", None)):
            self._done = True
            skip_package("ringcoll")


def hide_from_torch_compile() -> None:
    sys.meta_path.insert(0, finder := _Finder())
    finder.find_spec()
