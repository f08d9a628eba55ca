"""Exact sums and mpi4py's plain ones, in turn. For compare.py: exact_cases.py SAMPLES"""

import math
import sys
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI
from workloads import race, report

import ringcoll as rc

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import conjugate_gradient as example

samples, world = int(sys.argv[1]), MPI.COMM_WORLD
random = np.random.default_rng(world.rank)
SIZES = {"1 Ki": 1 << 10, "64 Ki": 1 << 16, "8 Mi": 1 << 23}


def duel(title, plain, exact, terms):
    """`terms` are this rank's for the result's first element."""
    assert np.ravel(exact())[0] == math.fsum(rc.all_gather(terms))
    report(title, race({"plain": plain, "exact": exact}, samples))


def plain_sum(x):
    return world.allreduce(x.sum())


def plain_dot(x, y):
    return world.allreduce(x @ y)


def plain_columns(x):
    world.Allreduce(MPI.IN_PLACE, x.sum(axis=0))


for kind, decades in (("", 0), (", 600 decades", 300)):
    for label, count in SIZES.items():
        x, y = random.normal(size=(2, count))
        x *= 10 ** random.uniform(-decades, decades, count)
        duel(f"`sum`, {label}{kind}", partial(plain_sum, x), partial(rc.exact.sum, x), x)
        duel(f"`dot`, {label}{kind}", partial(plain_dot, x, y), partial(rc.exact.dot, x, y), x * y)

for rows, columns in ((1 << 20, 8), (4096, 1000), (8, 1_000_000)):
    x = random.normal(size=(rows, columns))
    title = f"`sum`, {rows:,} rows of {columns:,} columns"
    duel(title, partial(plain_columns, x), partial(rc.exact.sum, x, axis=0), x[:, 0])

for side in (64, 400):
    dots = {"plain": example.plain_dot, "exact": example.exact_dot}
    rivals = {key: partial(example.solve, side, dot, world) for key, dot in dots.items()}
    report(f"the whole solver, {side} by {side} points", race(rivals, samples // 3))
