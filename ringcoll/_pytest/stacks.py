"""Where the main thread is, as another thread sees it."""

import ast
import linecache
import sys
import threading
import traceback
from contextlib import suppress
from itertools import islice, takewhile
from types import BuiltinMethodType, FrameType
from typing import NamedTuple

from ringcoll._transport.mpi.library import load_mpi

_MOST_FRAMES = 8


class Place(NamedTuple):
    stack: str
    state: int  # it changes when the program moves on, if only to a loop's next turn
    in_mpi: bool
    in_ringcoll: bool


def main_place() -> Place:
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    every = traceback.walk_stack(innermost)
    frames = list(takewhile(lambda each: not _is_in(each[0], "_pytest.", "pluggy."), every))
    # What a ringcoll call does while it waits changes all the time, so the place is its caller's.
    calls = [
        depth
        for depth, (frame, _) in enumerate(frames, 1)
        if _is_in(frame, "ringcoll.") and not _is_in(frame, "ringcoll._pytest.", "ringcoll.mpi4py.")
    ]
    shown = frames[max(calls, default=0) :][:_MOST_FRAMES] or [(innermost, innermost.f_lineno)]
    state = [(each.f_lasti, *map(id, list(each.f_locals.values()))) for each, _ in shown]
    stack = "".join(traceback.StackSummary.extract(reversed(shown)).format())
    return Place(stack, hash(tuple(state)), not calls and _calls_mpi(innermost), bool(calls))


def _is_in(frame: FrameType, *packages: str) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(packages)


def _calls_mpi(frame: FrameType) -> bool:
    """mpi4py's functions have no frames, and they poll, so neither the stack nor the CPU time tells
    them from a computation. The caller's source does."""
    code, mpi = frame.f_code, load_mpi()
    with suppress(Exception):  # there may be no source, and evaluating it may raise anything
        _, line, _, column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
        tree = ast.parse("".join(linecache.getlines(code.co_filename, frame.f_globals)))
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        callee = next(c.func for c in calls if (c.end_lineno, c.end_col_offset) == (line, column))
        if any(isinstance(node, ast.Call) for node in ast.walk(callee)):  # as in `Ibarrier().Wait`
            kinds = mpi.Intracomm, mpi.Request, mpi.Message, mpi.Win, mpi.File
            return isinstance(callee, ast.Attribute) and any(hasattr(k, callee.attr) for k in kinds)
        expression = compile(ast.Expression(callee), code.co_filename, "eval")
        function = eval(expression, frame.f_globals, frame.f_locals)
        # A carried method that waits in ringcoll has frames below it, so this one is in MPI.
        if isinstance(getattr(function, "__self__", None), mpi.Comm):
            return isinstance(function, BuiltinMethodType) or function.__module__ == mpi.__name__
        return bool(getattr(function, "func", function).__module__ == mpi.__name__)
    return False
