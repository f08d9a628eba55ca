"""Trains for 8 steps, with a commit every 2, in two calls of an elastic function.

It then repeats that without `hvd.elastic`, and compares. Given a path that does not exist, it makes
it, and rank 1 is killed at step 5.
"""

import os
import random
import signal
import sys
from pathlib import Path

import horovod.torch as hvd
import numpy as np
import torch
from horovod.torch.elastic.state import StateHandler, get_handler_registry, set_handler_registry
from torch import nn

hvd.init()


class Log(list):
    pass


class LogHandler(StateHandler):
    def save(self):
        self.copy = list(self.value)

    def restore(self):
        self.value[:] = self.copy

    def sync(self):
        self.value[:] = hvd.broadcast_object(list(self.value))


class Counting(hvd.elastic.TorchState):
    def save(self):
        self.saved_total = self.total
        super().save()

    def restore(self):
        self.total = self.saved_total
        super().restore()


def new_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(hvd.rank())
    sgd = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    state = Counting(
        model, optimizer, scheduler=scheduler, log=Log(), step=0, scale=lambda x: 2 * x
    )
    state.total = 0
    state.register_reset_callbacks([lambda: print("reset at", state.step)])
    return state


def train(state, until):
    while state.step < until:
        if state.step == 5 and hvd.rank() == 1 and not Path(sys.argv[1]).exists():
            Path(sys.argv[1]).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        state.optimizer.zero_grad()
        loss = state.model(torch.randn(5, 4) + np.random.rand() + random.random()).square().mean()
        state.scale(loss).backward()
        state.optimizer.step()
        state.scheduler.step()
        state.log.append(loss.item())
        state.total += loss.item()
        state.step += 1
        if state.step % 2 == 0:
            state.commit()
    return state.log, state.total, [x.tolist() for x in state.model.state_dict().values()]


set_handler_registry([(Log, LogHandler), *get_handler_registry()])
state = new_state()
hvd.elastic.run(train)(state, 3)
state.log.append("between the calls")
state.model[1].reset_running_stats()
result = hvd.elastic.run(train)(state, 8)

state = new_state()
train(state, 3)
state.log.append("between the calls")
state.model[1].reset_running_stats()
state.sync()
print("the same bits:", result == train(state, 8))
