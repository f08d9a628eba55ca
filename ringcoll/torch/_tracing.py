"""Shows the backend's calls to torch.profiler, and hides its code from torch.compile."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import TypeVar

import torch
from torch._C._dynamo import eval_frame

Class = TypeVar("Class", bound=type)

is_profiling = torch.autograd._profiler_enabled


def begin_event(name: str, inputs: list[torch.Tensor]) -> Callable[[], None]:
    """Begin a profiler event in this thread. Any thread may call what it returns, to end it."""
    event = torch.autograd._record_function_with_args_enter(f"ringcoll:{name}", *inputs)
    # The profiler belongs to this thread, and this is how torch lends it to another.
    ended = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)
    return partial(ended.set_result, None)


def uncompiled(cls: Class) -> Class:
    """Stop torch.compile at the class's methods, as it stops at those of a backend in C++.

    torch.compiler.disable would import the compiler, which takes seconds, and slow every call.
    """
    skip = eval_frame._FrameAction.SKIP
    with_callees = eval_frame._FrameExecStrategy(skip, skip)
    for member in vars(cls).values():
        method = member.fget if isinstance(member, property) else member
        if isinstance(method, FunctionType):
            eval_frame.set_code_exec_strategy(method.__code__, with_callees)
            vars(method)["_torchdynamo_disable"] = True  # or a compiled caller would inline it
    return cls
