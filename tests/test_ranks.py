"""Runs tests/ranks on real ranks."""

import pytest
from launching import ROOT, TWO_HOSTS, run_on_ranks

from ringcoll._launch.mpiexec import MPICH, find_mpiexec

# Importing torch costs each rank seconds, so these files run on some rank counts only.
CORE_ONLY = [
    f"--ignore={ROOT}/tests/ranks/test_{name}.py"
    for name in ("gradients", "horovod", "horovod_optimizer", "tensors")
]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7])
def test_on_ranks(ranks):
    run_on_ranks(ranks, ROOT / "tests/ranks", *(CORE_ONLY if ranks in (2, 7) else ()))


def test_on_a_ring_that_mixes_links():
    if find_mpiexec().family != MPICH:
        pytest.skip("only MPICH can pretend that one host is two")
    run_on_ranks(4, ROOT / "tests/ranks", *CORE_ONLY, "-k", "not mpi-", **TWO_HOSTS)


@pytest.mark.slow
def test_slow_cases_on_ranks():
    run_on_ranks(2, ROOT / "tests/ranks", "-m", "slow")
