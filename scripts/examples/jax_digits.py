"""Trains a small network on scikit-learn's digits in JAX, with Adam's state sharded over the ranks.

Each rank sees its own rows of the data, and keeps and updates its own chunk of each tensor. The
gradient of the gather is a reduce-scatter, so the program needs no other collective.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import ringcoll as rc
import ringcoll.jax as rj

jax.config.update("jax_enable_x64", True)  # so that the comparison can be strict

STEPS = 60
images, labels = load_digits(return_X_y=True)
images /= 16
rng = np.random.default_rng(0)
initial = {
    "w1": rng.normal(0, 0.1, (64, 32)),
    "b1": np.zeros(32),
    "w2": rng.normal(0, 0.1, (32, 10)),
    "b2": np.zeros(10),
}


def logits(weights, x):
    return jnp.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]


def loss(weights, rows):
    """These rows' part of the whole batch's mean cross-entropy."""
    log_odds = jax.nn.log_softmax(logits(weights, images[rows]))
    return -(log_odds * jax.nn.one_hot(labels[rows], 10)).sum() / len(images)


def adam(objective, start):
    def step(state, count):
        values, means, squares = state
        grads = jax.grad(objective)(values)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g**2, squares, grads)
        rate = 0.02 * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        values = jax.tree.map(
            lambda v, m, s: v - rate * m / (jnp.sqrt(s) + 1e-8), values, means, squares
        )
        return (values, means, squares), None

    zeros = jax.tree.map(jnp.zeros_like, start)
    return jax.lax.scan(step, (start, zeros, zeros), jnp.arange(1, STEPS + 1))[0][0]


chunks = {key: np.array_split(w, rc.size()) for key, w in initial.items()}
sizes = {key: [len(chunk) for chunk in each] for key, each in chunks.items()}


def gather(shards):
    return rj.grouped_all_gather(shards, sizes=sizes, name="weights")


@jax.jit
def train_sharded(shards):
    own_rows = slice(rc.rank(), None, rc.size())
    return gather(adam(lambda shards: loss(gather(shards), own_rows), shards))


trained = train_sharded({key: each[rc.rank()] for key, each in chunks.items()})
expected = adam(lambda weights: loss(weights, slice(None)), initial)
gap = rc.allreduce(max(float(abs(trained[key] - expected[key]).max()) for key in trained), op="max")
accuracy = (logits(trained, images).argmax(axis=1) == labels).mean()
if rc.rank() == 0:
    print(
        f"sharded Adam on {rc.size()} ranks: training accuracy {accuracy:.1%}, "
        f"weights within {gap:.1e} of one process"
    )
if not gap < 1e-10:
    sys.exit("the weights differ by more than rounding")
