"""Forks its own ranks, which start the backend in each of torch's ways. Rank 0 prints what it saw.

backend_without_mpi.py FOLDER BACKEND [elsewhere]: the last makes rank 2 seem to be on another host.
"""

import multiprocessing
import os
import signal
import socket
import sys

import torch
import torch.distributed as dist

import ringcoll as rc
import ringcoll.torch

FOLDER, BACKEND, SIZE = sys.argv[1], sys.argv[2], 3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def use_groups(rank, way):
    pair, across = dist.new_group([0, 1]), dist.new_group([0, 2])
    dist.all_reduce(total := torch.tensor([rank + 1]))
    dist.all_reduce(total, group=across if rank == 2 else pair) if rank else None
    if rank == 0:
        for group in (pair, across):
            dist.all_reduce(total.clone(), group=group)
        dist.recv(message := torch.zeros(100_000), 2)
        names = (group.name() for group in (dist.group.WORLD, pair, across))
        print(way, *names, total.item(), message.sum().item(), flush=True)
    elif rank == 2:
        dist.send(torch.ones(100_000), 0)


def lose_a_rank(rank):
    """Rank 1 is in a collective, and rank 0 waits for a message from the rank that dies."""
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.barrier() if rank else dist.recv(torch.zeros(1), 2)
    except rc.PeerError as error:
        os.write(1, f"lost {error.ranks}\n".encode())


def main(rank, ports):
    if rank == 2 and "elsewhere" in sys.argv:
        socket.gethostname = lambda: "elsewhere"
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[0]))
    ways = {
        "env": {},
        "tcp": {"init_method": f"tcp://127.0.0.1:{ports[1]}"},
        "file": {"init_method": f"file://{FOLDER}/file"},
        "store": {"store": dist.FileStore(f"{FOLDER}/store", SIZE)},
    }
    for way, options in ways.items():
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        dist.init_process_group(BACKEND, rank=rank, world_size=SIZE, **options)
        use_groups(rank, way)
    dist.barrier()
    if BACKEND == ringcoll.torch.NAME:
        lose_a_rank(rank)


arguments = [(rank, ports) for ports in [(free_port(), free_port())] for rank in range(SIZE)]
ranks = [multiprocessing.get_context("fork").Process(target=main, args=each) for each in arguments]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
