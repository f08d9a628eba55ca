"""Knows nothing of ringcoll. Each rank writes its losses to FOLDER/RANK.json.

plain_ddp.py FOLDER spawn starts its own ranks. Otherwise torchrun does, and if it may restart
them, one is killed.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

FOLDER, SIZE, STEPS = Path(sys.argv[1]), 3, 6


def train(rank, kill_at=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
    x, losses, saved = torch.randn(SIZE, 8, 5)[rank], [], FOLDER / f"{rank}.pt"
    if saved.exists():
        state, losses = torch.load(saved)
        model.load_state_dict(state)
    ddp = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    while len(losses) < STEPS:
        optimizer.zero_grad()
        loss = (ddp(x) - x[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        torch.save((model.state_dict(), losses), saved)
        dist.barrier()
        if len(losses) == kill_at and rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    report = {"losses": losses, "carrier": dist.group.WORLD.name()}
    (FOLDER / f"{rank}.json").write_text(json.dumps({"ddp": report}))
    dist.destroy_process_group()


def spawned(rank):
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=rank, world_size=SIZE)
    train(rank)


if __name__ == "__main__" and sys.argv[2:] == ["spawn"]:
    torch.multiprocessing.spawn(spawned, nprocs=SIZE)
elif __name__ == "__main__":
    dist.init_process_group("gloo")
    train(dist.get_rank(), kill_at=3 * int(os.environ["TORCHELASTIC_MAX_RESTARTS"]))
