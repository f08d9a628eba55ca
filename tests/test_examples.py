import re

import numpy as np
import pytest
from launching import ROOT, mpiexec, output_of
from safetensors.numpy import save_file

WORKED = {
    2: ["rank 0: [[2, 4], [10, 12]]", "rank 1: [[33, 44], [77, 88]]"],
    4: [
        "rank 3: [28, 32]",
        "rank 2: (1, 1, 32, 32), 4 x columns 64-95",
        "rank 1: float32 [1.5, 0.0], float16 [0.0, 1.5]",
    ],
}


@pytest.mark.parametrize("ranks", WORKED)
def test_worked_examples(ranks):
    output = output_of(mpiexec(ranks, ROOT / "scripts/examples/worked_examples.py"))
    assert all(line in output for line in WORKED[ranks])


def test_the_explicit_ring_gives_the_defaults_bits():
    output = output_of(mpiexec(3, ROOT / "scripts/examples/explicit_ring.py"))
    digests = re.findall(r"  ([0-9a-f]{16})  ", output)
    assert len(digests) == 3 and len(set(digests)) == 1


def test_ranks_hold_one_copy_of_a_table(extension):
    output = output_of(mpiexec(4, ROOT / "scripts/examples/shared_table.py", "256"))
    assert 230 < int(re.search(r"table of 256 MiB in (\d+) MiB", output)[1]) < 300


def test_digits_training_matches_one_process():
    output = output_of(mpiexec(3, ROOT / "scripts/examples/train_digits.py"))
    results = re.findall(r"accuracy (.*)%, weights within (\S+)", output)
    assert len(results) == 2
    assert all(float(accuracy) > 95 and float(gap) < 1e-10 for accuracy, gap in results)


def test_averaging_a_checkpoint(tmp_path):
    tensors = {"w": np.ones((300, 200), "f"), "b": np.ones(7, "e"), "steps": np.array(3)}
    save_file(tensors, tmp_path / "model.safetensors")
    job = mpiexec(
        4, ROOT / "scripts/examples/average_checkpoint.py", tmp_path / "model.safetensors"
    )
    assert "2 tensors, 0.2 MiB, 4 ranks: the average matches NumPy" in output_of(job)


def test_the_solver_has_the_same_bits_on_any_ranks_only_with_exact_sums():
    output = output_of(mpiexec(4, ROOT / "scripts/examples/conjugate_gradient.py", "40"))
    plain, exact = (re.findall(rf"{kind}_dot on \d: (.*)", output) for kind in ("plain", "exact"))
    assert len(plain) == len(exact) == 4 and len(set(plain)) > 1 and len(set(exact)) == 1
