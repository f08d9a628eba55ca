"""A 2-D FFT of a matrix whose rows are spread over the ranks. Each transpose is one call.

    ringcoll run -n 3 scripts/examples/fft_2d.py

Neither length need divide by the rank count. The result matches numpy.fft.fft2 in one process.
"""

import sys

import numpy as np

import ringcoll as rc

SHAPE = 250, 301


def fft_2d(rows):
    rows = np.fft.fft(rows, axis=1)
    columns = rc.all_to_all(rows, axis=1, concat_axis=0, sizes="balanced", name="to columns")
    columns = np.fft.fft(columns, axis=0)
    return rc.all_to_all(columns, axis=0, concat_axis=1, sizes="balanced", name="to rows")


matrix = np.random.default_rng(0).normal(size=SHAPE) if rc.rank() == 0 else None
spectrum = rc.gather(fft_2d(rc.scatter(matrix, sizes="balanced")))

if rc.rank() == 0:
    gap = np.abs(spectrum - np.fft.fft2(matrix)).max()
    print(f"{SHAPE[0]} x {SHAPE[1]} on {rc.size()} ranks: within {gap:.1e} of one process")
    sys.exit(not gap < 1e-9)
