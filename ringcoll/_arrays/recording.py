"""Tracers and tapes record what is done to a tensor, and would not see a ringcoll call."""

import sys
from typing import Any


def refuse_recording(value: object) -> None:
    modules: dict[str, Any] = sys.modules
    if (torch := modules.get("torch")) and isinstance(value, torch.Tensor):
        if tracer := _torch_tracer(torch):
            raise TypeError(f"{tracer} cannot follow a ringcoll call: make the call outside it")
    elif tapes := modules.get("tensorflow.python.eager.record"):
        is_tensorflows = hasattr(type(value), "__tf_tensor__")
        if is_tensorflows and tapes.could_possibly_record():
            raise TypeError(
                "a TensorFlow tensor would lose its gradient: make the call outside the "
                "GradientTape, or pass tensor.numpy()"
            )


def _torch_tracer(torch: Any) -> str | None:
    if torch._C._is_tracing():
        return "torch.jit.trace"
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    # The flag is for all threads, and the mode for this one.
    in_fx = torch.fx._symbolic_trace._is_fx_tracing_flag
    return "torch.fx" if in_fx and torch.fx.experimental.proxy_tensor.get_proxy_mode() else None
