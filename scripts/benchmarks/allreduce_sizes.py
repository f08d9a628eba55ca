"""Allreduce of float32 at the given sizes, beside MPI's own. For compare.py."""

import argparse
import math

import numpy as np
from workloads import report

from ringcoll._bench.sweep import measure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sizes", type=int, nargs="+", help="in bytes")
parser.add_argument("--samples", type=int, default=15)
parser.add_argument("--sample-seconds", type=float, default=0.003)
parser.add_argument("--mpi-up-to", type=int, default=math.inf, help="above it, time only ringcoll")
options = parser.parse_args()

for size in options.sizes:
    timing = options.samples, options.sample_seconds
    row = measure("allreduce", size, np.dtype("float32"), *timing, size <= options.mpi_up_to)
    assert not row.wrong and not row.mpi_wrong, row
    report(size, {"ringcoll": row.time_us / 1e6, "MPI": row.mpi_us and row.mpi_us / 1e6})
