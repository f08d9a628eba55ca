"""Runs tests/ranks on real ranks. front_ends/ runs the front ends' part of it."""

import json

import pytest
from launching import ROOT, TWO_HOSTS, mpiexec, needs_pretend_hosts, output_of, run_on_ranks

RANKS = ROOT / "tests/ranks"
CORE = [RANKS, *(f"--ignore={RANKS}/{name}" for name in ("horovod", "jax", "torch"))]
# Importing torch costs each rank seconds, so these files run on some rank counts only.
NO_TORCH = [
    f"--ignore={RANKS}/{name}.py"
    for name in ("arrays/test_staging", "arrays/test_tensors", "calls/test_gradients")
]
slow = pytest.mark.slow


@pytest.mark.parametrize("ranks", [3, *(pytest.param(n, marks=slow) for n in (1, 2, 4, 7))])
def test_on_ranks(ranks):
    run_on_ranks(ranks, *CORE, *(() if ranks in (1, 3) else NO_TORCH))


@slow
@needs_pretend_hosts
@pytest.mark.parametrize("ranks", [4, 5])
def test_on_two_hosts(ranks):
    chosen = [RANKS / "test_differential.py"] if ranks == 5 else [*CORE, *NO_TORCH]
    run_on_ranks(ranks, *chosen, **TWO_HOSTS)


@slow
def test_exact_sums_on_five_ranks():
    run_on_ranks(5, RANKS / "test_exact.py")


@slow
def test_without_the_extension():
    run_on_ranks(3, *CORE, NO_TORCH[1], PYTHONPATH=str(ROOT / "tests/without_extension"))


@slow
def test_slow_cases_on_ranks():
    run_on_ranks(2, *CORE, "-m", "slow")


@pytest.mark.parametrize(
    ("case", "variables"),
    [
        ("2", {}),
        ("3", {}),
        pytest.param("3", {"RINGCOLL_ALGORITHM": "ring", "RINGCOLL_LINK": "mpi"}, marks=slow),
        pytest.param("3", {"RINGCOLL_KERNELS": "numpy"}, marks=slow),
        pytest.param("4", {"RINGCOLL_ALGORITHM": "ring"}, marks=slow),
        pytest.param("7", {}, marks=slow),
        ("4 on two hosts, dealt in turn", TWO_HOSTS | {"RINGCOLL_LEVELS": "flat"}),
    ],
    ids=str,
)
def test_results_have_the_bits_of_the_first_release(case, variables, request):
    if "hosts" in case:
        request.getfixturevalue("mpich")
    recorded = json.loads((ROOT / "tests/programs/digests.json").read_text())[case]
    job = mpiexec(int(case[0]), ROOT / "tests/programs/digests.py", **variables)
    assert json.loads(output_of(job)) == recorded
