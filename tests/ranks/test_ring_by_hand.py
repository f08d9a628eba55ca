import pytest
from examples.ring_by_hand import ring_allreduce
from reference import assert_same_bits, hosts_of, random_array

import ringcoll as rc


@pytest.mark.parametrize("shape", [(1,), (5, 7), (100_003,)], ids=str)
def test_it_has_the_bits_of_allreduce(rank, size, shape):
    if len(hosts_of(size)) > 1:
        pytest.skip("the example knows nothing of hosts")
    for dtype in "fdDi":
        x = random_array(rank, shape, dtype)
        assert_same_bits(ring_allreduce(x), rc.allreduce(x))
