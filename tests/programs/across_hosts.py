"""Four ranks dealt alternately to two hosts. Prints the share of the data that left one."""

from pathlib import Path

import numpy as np
import reference

import ringcoll as rc

ORDER = (0, 2, 1, 3)
rank, counter = rc.rank(), Path("/sys/class/net/eth0/statistics/tx_bytes")

for count in (12, 2_000_000):
    inputs = [reference.random_array(each, count, "f") for each in range(4)]
    x = inputs[rank]
    chunk = rc.reduce_scatter(x)
    reference.assert_same_bits(chunk, reference.reduce_scatter(inputs, rank, order=ORDER))
    before = int(counter.read_text())
    total = rc.allreduce(x)
    rc.barrier()
    sent = int(counter.read_text()) - before
    reference.assert_same_bits(total, reference.allreduce(inputs, order=ORDER))
    assert np.array_equal(rc.all_gather(chunk), total)
if rank == 0:
    print(sent / x.nbytes)
