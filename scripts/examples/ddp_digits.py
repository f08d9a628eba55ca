"""An ordinary Gloo script, which trains on the digits data with DDP and times its steps.

torchrun --standalone --nproc-per-node 2 ddp_digits.py
ringcoll torchrun --standalone --nproc-per-node 2 ddp_digits.py
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--width", type=int, default=1024, help="of the two hidden layers")
parser.add_argument("--batch", type=int, default=32, help="images for each rank in a step")
options = parser.parse_args()

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 16

torch.manual_seed(0)
width = options.width
layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 10)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

seconds = []
for step in range(1, options.steps + 1):
    rows = torch.randint(len(images), (ranks, options.batch))[rank]
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
    loss.backward()
    optimizer.step()
    seconds.append(time.perf_counter() - start)
    if step == 1 or step % 20 == 0:
        total = loss.detach()
        dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total / ranks:.6f}")

if rank == 0:
    print(f"median step on {dist.group.WORLD.name()}: {statistics.median(seconds) * 1e3:.2f} ms")
dist.destroy_process_group()
