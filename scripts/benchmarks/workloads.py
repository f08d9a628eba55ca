"""What several benchmarks share. It also runs in Horovod's environment, without ringcoll."""

import json
import runpy
from pathlib import Path

_timing = runpy.run_path(str(Path(__file__).parents[2] / "ringcoll/_bench/timing.py"))
race, REWRITE_BYTES = _timing["race"], _timing["REWRITE_BYTES"]


def resnet50_shapes():
    """The 161 parameter tensors of ResNet-50: 25,557,032 elements."""
    shapes = []

    def convolution(outputs, inputs, side):
        shapes.extend([(outputs, inputs, side, side), (outputs,), (outputs,)])

    convolution(64, 3, 7)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            convolution(width, channels, 1)
            convolution(width, width, 3)
            convolution(4 * width, width, 1)
            if block == 0:
                convolution(4 * width, channels, 1)
            channels = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def perceptron_step(wrap_model=None, wrap_optimizer=None):
    """A training step of 16 layers with 4.2 million parameters, as a function."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(512, 512), nn.Tanh())))
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.01), torch.randn(32, 512)
    if wrap_optimizer:
        optimizer = wrap_optimizer(optimizer, model.named_parameters())
    if wrap_model:
        model = wrap_model(model)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def report(title, seconds):
    """Rank 0 prints a line of JSON for compare.py."""
    from mpi4py import MPI

    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps({"title": title, "seconds": seconds}), flush=True)
