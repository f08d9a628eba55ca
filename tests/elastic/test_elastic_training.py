"""Elastic jobs that train with torch."""

import re
import sys
from pathlib import Path

import pytest
from launching import ROOT, output_of, run

pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def test_a_kill_at_step_5_resumes_at_step_4_with_each_ranks_own_bits(tmp_path):
    horovodrun = Path(sys.executable).with_name("horovodrun")
    script = sys.executable, ROOT / "tests/programs/elastic_training.py", tmp_path / "mark"
    output = output_of(run([horovodrun, "-np", "2", "--min-np", "2", "-H", "localhost:2", *script]))
    assert sorted(re.findall(r"reset at (\d+)", output)) == ["2", "2", "4", "4"]
    assert output.count("the same bits: True") == 2


def test_digits_with_kills_and_resizes():
    soak = [sys.executable, ROOT / "scripts/tools/soak_elastic.py", "--kills", "1"]
    output = output_of(run(soak, timeout=300))
    assert "the weights are the undisturbed run's" in output and "used once" in output
