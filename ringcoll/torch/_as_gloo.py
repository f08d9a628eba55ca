"""Under `ringcoll torchrun` and `ringcoll exec`, these replace functions in distributed_c10d.

Each takes the function that it replaces, and then that function's arguments.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import BackendConfig

from ringcoll._front import Unavailable, log
from ringcoll._torch_private import groups
from ringcoll.torch._group import NAME, Group


def new_process_group_helper(
    original: Callable[..., Any],
    group_size: int,
    group_rank: int | None,
    global_ranks_in_group: list[int],
    backend: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`init_process_group`, `new_group` and device meshes all come here."""
    make = partial(original, group_size, group_rank, global_ranks_in_group)
    backends = BackendConfig(backend).get_device_backend_map()
    has_accelerator = torch.accelerator.is_available()
    # A build for CUDA has NCCL as its default, even where there is no GPU.
    is_cpu_default = backend == dist.Backend.UNDEFINED and not has_accelerator
    if backends.get("cpu") != dist.Backend.GLOO and not is_cpu_default:
        return make(backend, *args, **kwargs)
    try:
        if has_accelerator and len(set(backends.values())) > 1:
            raise Unavailable("it has another backend for an accelerator")
        group, store = make(NAME, *args, **kwargs)
    except Unavailable as obstacle:  # on every member
        if group_rank == 0:
            log.warning("ringcoll: this group stays on Gloo, because %s", obstacle)
        return make(backend, *args, **kwargs)
    if isinstance(group, Group):
        # torch and scripts choose devices, and allow calls such as monitored_barrier, by this name.
        groups().pg_map[group] = backend, store
        groups().pg_backend_config[group] = str(BackendConfig(backend))
    return group, store


def set_pg_timeout(original: Callable[..., None], timeout: timedelta, group: Any = None) -> None:
    if isinstance(chosen := group or dist.group.WORLD, Group):
        chosen.set_timeout(timeout)
    else:
        original(timeout, group)
