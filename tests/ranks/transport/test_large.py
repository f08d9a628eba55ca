"""Sizes that reach the paths for long runs and large outputs."""

import numpy as np
import pytest
import reference
from mpi4py import MPI
from reference import assert_same_bits, random_array

import ringcoll as rc

SIZE, RANK = rc.size(), rc.rank()


@pytest.mark.parametrize("dtype", ["f", "e", reference.BFLOAT16], ids=str)
@pytest.mark.parametrize("count", [3001, 700_001])
def test_sizes_beyond_one_block_and_one_segment(dtype, count):
    inputs = [random_array(rank, count, dtype) for rank in range(SIZE)]
    assert_same_bits(rc.allreduce(inputs[RANK], op="mean"), reference.allreduce(inputs, "average"))


def test_outputs_large_enough_to_bypass_the_cache(needs):
    needs(2, 3)
    base = np.arange(1031 * 4099 * SIZE, dtype=np.int32).reshape(1031, -1)
    x, total = base + RANK, base * SIZE + sum(range(SIZE))
    assert_same_bits(rc.allreduce(x), total)
    chunk = rc.reduce_scatter(x, 1)
    assert_same_bits(chunk, np.split(total, SIZE, 1)[RANK])
    assert_same_bits(rc.all_gather(chunk, 1), total)


@pytest.mark.slow
def test_a_piece_over_two_gibibytes():
    big = 2**31 + 5
    x = np.full(big if RANK == 0 else 3, RANK + 1, np.uint8)
    x[-1] = 200
    result = rc.all_gather(x)
    assert result.shape == (big + 3 * (SIZE - 1),)
    assert result[: big - 1].min() == result[: big - 1].max() == 1
    assert result[big - 1 : big + 3].tolist() == [200, 2, 2, 200]
    assert MPI.COMM_WORLD.allreduce(1) == SIZE
