"""Knows nothing of ringcoll. Each rank writes what it saw to FOLDER/RANK.json."""
# ruff: noqa: E402

import os

VARIABLES = dict(os.environ)  # before torch is imported

import json
import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.fsdp import fully_shard

FOLDER = Path(sys.argv[1])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
MINUTE = timedelta(minutes=1)
values, carriers = {}, {}


def use(label, group):
    total = torch.tensor([RANK + 1.0])
    dist.all_reduce(total, group=group)
    values[label] = [total.item(), dist.get_backend(group), dist.get_backend_config(group)]
    carriers[label] = group.name()


def start_again(*args, **kwargs):
    dist.destroy_process_group()
    # Under an old group's name, Gloo would find old addresses in torchrun's store.
    c10d._world.group_count = 100 * len(values)
    dist.init_process_group(*args, **kwargs)


def losses(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.randn(SIZE, 8, 5)[RANK]
    for _ in range(5):
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        yield loss.item()


def helper():
    """As the process of an asynchronous checkpoint does."""
    store = dist.FileStore(str(FOLDER / "helpers"), SIZE)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE, timeout=MINUTE)
    use("helper", dist.group.WORLD)
    dist.barrier()
    (FOLDER / f"helper {RANK}").write_text(carriers["helper"])


address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
client = dist.TCPStore(*address, is_master=False, timeout=MINUTE)
client.set(f"from {RANK}", str(RANK))
own = dist.TCPStore(*address, is_master=RANK == 0, timeout=MINUTE)
values["store"] = [own.get(f"from {rank}").decode() for rank in range(SIZE)]

child = multiprocessing.get_context("fork").Process(target=helper)
child.start()
child.join()
assert child.exitcode == 0

mesh = dist.init_device_mesh("cpu", (SIZE, 1))  # which makes the default group
use("default", dist.group.WORLD)
use("mesh columns", mesh.get_group(0))
use("mesh rows", mesh.get_group(1))

start_again("gloo")
use("gloo", dist.group.WORLD)
use("inherited", dist.new_group())
use("by device", dist.new_group(backend="cpu:gloo"))
ends = dist.new_group([0, SIZE - 1], backend=dist.Backend.GLOO)
if RANK in (0, SIZE - 1):
    use("ends", ends)
    dist.monitored_barrier(ends, timeout=MINUTE, wait_all_ranks=True)
dist.monitored_barrier()
c10d._set_pg_timeout(MINUTE)
training = {
    "DDP": list(losses(nn.parallel.DistributedDataParallel)),
    "FSDP2": list(
        losses(lambda model: fully_shard(model, mesh=dist.init_device_mesh("cpu", (SIZE,))))
    ),
}
mismatch = None
if carriers["gloo"] != "gloo":  # which would abort
    try:
        dist.all_reduce(torch.ones(2, 3) if RANK == 1 else torch.ones(4))
    except RuntimeError as error:
        mismatch = f"{type(error).__name__}: {error}"
dist.barrier()

start_again("gloo", store=dist.HashStore(), rank=0, world_size=1)
use("alone", dist.group.WORLD)
dist.destroy_process_group()

report = {"variables": VARIABLES, "values": values, "carriers": carriers, "losses": training}
report["helper's carrier"] = (FOLDER / f"helper {RANK}").read_text()
(FOLDER / f"{RANK}.json").write_text(json.dumps(report | {"mismatch": mismatch}))
