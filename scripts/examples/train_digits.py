"""Trains a small network on scikit-learn's digits in NumPy, in two distributed ways.

Each rank sees its own rows of the data. Both ways match one process on the whole batch.
"""

import sys

import numpy as np
from sklearn.datasets import load_digits

import ringcoll as rc

STEPS = 60
images, labels = load_digits(return_X_y=True)
images /= 16
own_rows = slice(rc.rank(), None, rc.size())


def initial_weights():
    rng = np.random.default_rng(0)
    return {
        "w1": rng.normal(0, 0.1, (64, 32)),
        "b1": np.zeros(32),
        "w2": rng.normal(0, 0.1, (32, 10)),
        "b2": np.zeros(10),
    }


def forward(weights, x):
    hidden = np.tanh(x @ weights["w1"] + weights["b1"])
    return hidden, hidden @ weights["w2"] + weights["b2"]


def gradients(weights, rows):
    """These rows' part of the gradient of the whole batch's mean cross-entropy."""
    x = images[rows]
    hidden, logits = forward(weights, x)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels[rows]]) / len(images)
    back = error @ weights["w2"].T * (1 - hidden**2)
    return {"w1": x.T @ back, "b1": back.sum(0), "w2": hidden.T @ error, "b2": error.sum(0)}


def descend(weights, velocity, grads):
    for key, grad in grads.items():
        velocity[key] = 0.9 * velocity.get(key, 0) + grad
        weights[key] -= 0.3 * velocity[key]


def one_process():
    weights, velocity = initial_weights(), {}
    for _ in range(STEPS):
        descend(weights, velocity, gradients(weights, slice(None)))
    return weights


def data_parallel():
    weights, velocity = initial_weights(), {}
    for _ in range(STEPS):
        descend(weights, velocity, rc.grouped_allreduce(gradients(weights, own_rows)))
    return weights


def sharded_optimizer():
    """Each rank keeps the momentum of its own chunk of each tensor, and updates only that."""
    weights, velocity = initial_weights(), {}
    shards = {key: np.array_split(w, rc.size())[rc.rank()].copy() for key, w in weights.items()}
    for _ in range(STEPS):
        grads = rc.grouped_reduce_scatter(gradients(weights, own_rows), sizes="balanced")
        descend(shards, velocity, grads)
        rc.grouped_all_gather(shards, out=weights)
    return weights


expected = one_process()
for train in (data_parallel, sharded_optimizer):
    trained = train()
    gap = rc.allreduce(max(abs(trained[key] - expected[key]).max() for key in trained), op=rc.Max)
    accuracy = (forward(trained, images)[1].argmax(axis=1) == labels).mean()
    if rc.rank() == 0:
        print(
            f"{train.__name__} on {rc.size()} ranks: training accuracy {accuracy:.1%}, "
            f"weights within {gap:.1e} of one process"
        )
    if not gap < 1e-10:
        sys.exit("the weights differ by more than rounding")
