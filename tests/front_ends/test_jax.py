"""The JAX front end, on real ranks."""

import importlib.util
import re

import pytest
from launching import ROOT, mpiexec, output_of, run_on_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs jax")


@pytest.mark.parametrize("ranks", [3, pytest.param(2, marks=pytest.mark.slow)])
def test_on_ranks(ranks):
    run_on_ranks(ranks, ROOT / "tests/ranks/jax")


@pytest.mark.slow
def test_digits_training_matches_one_process():
    output = output_of(mpiexec(3, ROOT / "scripts/examples/jax_digits.py"))
    ((accuracy, gap),) = re.findall(r"accuracy (.*)%, weights within (\S+)", output)
    assert float(accuracy) > 95 and float(gap) < 1e-10
