"""CUDA tensors travel through copies in pinned host memory.

Each copy runs on the thread's current stream, after the kernels queued there, and is waited for.
So once a call has ended, its tensors are ready for use on any stream.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def host_like(tensor: Any) -> Any:
    """torch keeps pinned memory for reuse, so only the first buffer of a size is slow to get."""
    empty = sys.modules["torch"].empty
    return empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)


def to_host(tensor: Any) -> Any:
    host = host_like(tensor)
    host.copy_(tensor.detach())
    return host


def write(out: Any, values: Any) -> None:
    """On any device, and whether or not `out` requires grad or was made in inference mode."""
    torch = sys.modules["torch"]
    with torch.inference_mode(out.is_inference()), torch.no_grad():
        out.copy_(values)
    if out.is_cuda:  # `copy_` does not wait for its work on the device itself
        torch.cuda.current_stream(out.device).synchronize()


def on_these_streams(task: Callable[..., Any]) -> Callable[..., Any]:
    """For running `task` later or in another thread, where other streams may be current."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    if not (cuda and cuda.is_initialized()):
        return task
    streams = list(map(cuda.current_stream, range(cuda.device_count())))

    def run(*args: Any) -> Any:
        with ExitStack() as stack:
            for stream in streams:
                # Selecting a stream would make a CUDA context on a device that has none.
                if cuda.current_stream(stream.device) != stream:
                    stack.enter_context(cuda.stream(stream))
            return task(*args)

    return run
