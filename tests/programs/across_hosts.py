"""Four ranks dealt alternately to two hosts. Prints the share of the data that left one."""

from pathlib import Path

import numpy as np
import reference

import ringcoll as rc

HOSTS = [[0, 2], [1, 3]]
rank, counter = rc.rank(), Path("/sys/class/net/eth0/statistics/tx_bytes")

for count in (12, 2_000_000):
    inputs = [reference.random_array(each, count, "f") for each in range(4)]
    x = inputs[rank]
    chunk = rc.reduce_scatter(x)
    reference.assert_same_bits(chunk, reference.reduce_scatter(inputs, rank, hosts=HOSTS))
    total = rc.allreduce(x)
    reference.assert_same_bits(total, reference.allreduce(inputs, hosts=HOSTS))
    assert np.array_equal(rc.all_gather(chunk), total)

readings = []
for _ in range(4):
    rc.barrier()  # until then, the last call's bytes may still be leaving
    readings.append(int(counter.read_text()))
    rc.allreduce(x)
if rank == 0:
    print(np.diff(readings).min() / x.nbytes)  # TCP may send some bytes twice
