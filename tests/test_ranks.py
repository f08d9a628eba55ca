"""Runs tests/ranks on real ranks."""

import re

import pytest
from launching import ROOT, mpiexec, output_of


def run_on_ranks(ranks, *options, **variables):
    pytest_command = [
        "-m",
        "mpi4py",
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--with-mpi",
        "-xq",
        "--tb=short",
        "--color=no",
    ]
    job = mpiexec(ranks, *pytest_command, *options, timeout=600, **variables)
    assert len(re.findall(r"\d+ passed", output_of(job))) == ranks


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 7])
def test_on_ranks(ranks):
    run_on_ranks(ranks, ROOT / "tests/ranks")


@pytest.mark.slow
def test_slow_cases_on_ranks():
    run_on_ranks(2, ROOT / "tests/ranks", "-m", "slow")
