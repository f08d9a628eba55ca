"""Trains on the digits data with DistributedOptimizer, and compares with one process.

horovodrun -np 3 python train_digits.py
"""

import copy
import hashlib

import horovod.torch as hvd
import torch
from sklearn.datasets import load_digits
from torch import nn

hvd.init()
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images /= 16


def train(model, optimizer, rows, scale):
    for _ in range(8):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows], reduction="sum")
        (loss * scale / len(images)).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)


torch.manual_seed(hvd.rank())
layers = nn.Linear(64, 400), nn.Tanh(), nn.Linear(400, 400), nn.Tanh(), nn.Linear(400, 10)
model = nn.Sequential(*layers).double()
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
alone = copy.deepcopy(model)

optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
weights = train(model, optimizer, slice(hvd.rank(), None, hvd.size()), hvd.size())
print("weights", hashlib.sha256(weights.numpy()).hexdigest()[:16])
if hvd.rank() == 0:
    gap = (weights - train(alone, sgd(alone), slice(None), 1)).abs().max()
    accuracy = (model(images).argmax(1) == labels).double().mean()
    print(f"training accuracy {accuracy:.1%}, weights within {gap:.1e} of one process")
