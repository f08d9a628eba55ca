"""Importing this registers the torch.distributed backend "ringcoll", and "mpi://" to start it."""

import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import ringcoll as rc
from ringcoll._front import core_of, is_mpi_world, torchrun_place
from ringcoll.torch._group import NAME, Group, seconds

__all__: list[str] = []

if torch.__version__ < "2.7.0.dev":
    raise ImportError(
        f"the ringcoll backend needs torch 2.7 or later, not {torch.__version__}: earlier releases "
        "discard a Python backend's work handles, and DistributedDataParallel then hangs"
    )


def _create(options: Any, _: object) -> Group:
    timeout, store = seconds(options.timeout), options.store
    rank, size, members = options.group_rank, options.group_size, options.global_ranks_in_group
    if members and isinstance(world := dist.group.WORLD, Group):
        return world.subgroup(list(members), timeout, store)
    if members or not is_mpi_world(size):
        return Group(rc.Ring.from_store(store, rank, size, timeout=timeout), store)
    if (rank, size) != (rc.rank(), rc.size()):
        raise rc.RingError(
            f"torch takes this process for rank {rank} of {size}, but to MPI it is rank "
            f"{rc.rank()} of {rc.size()}: number the ranks as the launcher does"
        )
    return Group(rc.Ring(timeout=timeout), store)


def _rendezvous(url: str, timeout: timedelta = dist.default_pg_timeout, **_: Any) -> Iterator[Any]:
    if torchrun_place():
        yield from dist.rendezvous("env://", timeout=timeout)
    with rc.Ring(timeout=seconds(timeout), link="mpi") as ring:
        store = _store(ring, timeout)
    yield store, rc.rank(), rc.size()


def _store(ring: rc.Ring, timeout: timedelta) -> Any:
    """This backend needs none, but a Gloo group beside it does. Only loopback is sure to work."""
    if len(core_of(ring).topology.hosts) > 1:
        return dist.HashStore()
    listener = socket.create_server(("127.0.0.1", 0)) if rc.rank() == 0 else None
    port = rc.broadcast(listener.getsockname()[1] if listener else 0, comm=ring)
    serving = {}
    if listener:
        serving = {"is_master": True, "master_listen_fd": listener.detach()}
        if torch.__version__ < "2.8.0.dev":  # where only the server without libuv takes a socket
            serving["use_libuv"] = False
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout, wait_for_workers=False, **serving)
    rc.barrier(ring)  # rank 0 might otherwise end before the others have connected
    return store


def _register() -> None:
    """From release 2.14, torch finds this through an entry point."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


_register()
dist.register_rendezvous_handler("mpi", _rendezvous)
