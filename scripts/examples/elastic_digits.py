"""Trains on the digits data, and goes on when a rank is killed or the hosts change.

horovodrun -np 2 --min-np 2 -H localhost:2 python elastic_digits.py --pause 0.1
"""

import argparse
import hashlib
import math
import os
import time

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits
from torch import nn

BATCH = 16

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--pause", type=float, default=0, help="seconds per step, to kill a rank in")
options = parser.parse_args()
print("process", os.getpid())

hvd.init()
pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
torch.manual_seed(hvd.rank())
model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))
adam = torch.optim.Adam(model.parameters(), lr=0.01)
optimizer = hvd.DistributedOptimizer(adam, model.named_parameters(), op=hvd.Sum)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)
sampler = hvd.elastic.ElasticSampler(images, pad=False)


def report(text):
    if hvd.rank() == 0:
        print(text)


def learn_from(rows):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images[rows]), labels[rows], reduction="sum")
    (loss / (BATCH * hvd.size())).backward()
    optimizer.step()
    time.sleep(options.pause)


@hvd.elastic.run
def train(state):
    while sampler.epoch < options.epochs:
        own = torch.tensor(list(sampler), dtype=torch.int64)
        # Every rank takes as many steps, even if its last batch is empty.
        for batch in range(math.ceil(len(sampler.remaining_indices) / (BATCH * hvd.size()))):
            learn_from(rows := own[batch * BATCH : (batch + 1) * BATCH])
            sampler.record_batch(batch, BATCH)
            state.uses += hvd.allreduce(rows.bincount(minlength=len(images)), op=hvd.Sum)
            state.step += 1
            if state.step % 2 == 0:
                state.commit()
                report(f"step {state.step} of epoch {sampler.epoch} on {hvd.size()} ranks")
        report(f"epoch {sampler.epoch} used each sample {state.uses.unique().tolist()} times")
        state.uses.zero_()
        scheduler.step()
        sampler.set_epoch(sampler.epoch + 1)


uses = torch.zeros_like(labels)
train(
    hvd.elastic.TorchState(
        model, optimizer, scheduler=scheduler, sampler=sampler, step=0, uses=uses
    )
)
weights = nn.utils.parameters_to_vector(model.parameters()).detach()
print("weights", hashlib.sha256(weights.numpy()).hexdigest()[:16])
report(f"training accuracy {(model.eval()(images).argmax(1) == labels).float().mean():.1%}")
