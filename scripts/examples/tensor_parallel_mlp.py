"""A tensor-parallel MLP: all_gather on the way in and reduce_scatter on the way out.

    ringcoll run -n 2 scripts/examples/tensor_parallel_mlp.py

Activations are split along their last axis and weights along the hidden one. Training matches one
process that holds everything.
"""

import sys

import torch

import ringcoll as rc

rank, size = rc.rank(), rc.size()
torch.manual_seed(0)
x, target = torch.randn(2, 16, 24).double()
layers = [(torch.randn(24, 50).double() / 5, torch.randn(50, 24).double() / 7) for _ in range(2)]


def own(tensor, axis):
    return tensor.tensor_split(size, axis)[rank]


def train(layers, x, target, gather, scatter):
    layers = [[weight.clone().requires_grad_() for weight in layer] for layer in layers]
    for _ in range(20):
        h = x
        for up, down in layers:
            h = h + scatter(torch.tanh(gather(h) @ up) @ down)
        loss = (h - target).square().sum() / 16
        loss.backward()
        for weight in (weight for layer in layers for weight in layer):
            weight.data -= 0.02 * weight.grad
            weight.grad = None
    return layers, loss.item()


whole, expected_loss = train(layers, x, target, torch.clone, torch.clone)
shards, loss = train(
    [(own(up, 1), own(down, 0)) for up, down in layers],
    own(x, -1),
    own(target, -1),
    lambda h: rc.all_gather(h, axis=-1),
    lambda h: rc.reduce_scatter(h, axis=-1, sizes="balanced"),
)

gaps = [(s[i] - own(w[i], 1 - i)).abs().max().item() for s, w in zip(shards, whole) for i in (0, 1)]
gap, loss = rc.allreduce(max(gaps), op=rc.Max), rc.allreduce(loss)
if rank == 0:
    print(f"loss {loss:.6f} on {size} ranks, {expected_loss:.6f} on one; weights within {gap:.1e}")
sys.exit(not gap < 1e-12)
