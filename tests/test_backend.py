"""The torch.distributed backend, on real ranks."""

import sys

import pytest
from launching import RINGCOLL, ROOT, mpiexec, output_of, run, run_on_ranks

pytest.importorskip("torch")


@pytest.mark.parametrize("ranks", [*(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3)), 4])
def test_on_ranks(ranks):
    run_on_ranks(ranks, ROOT / "tests/backend")


def test_a_checkpoint_saved_on_two_ranks_loads_on_three(tmp_path):
    for action, ranks in (("save", 2), ("load", 3)):
        program = (ROOT / "tests/programs/checkpoint.py", action, tmp_path)
        assert output_of(run([*RINGCOLL, "run", "-n", str(ranks), *program])) == "ok\n" * ranks


def test_the_tensor_parallel_example():
    assert "weights within" in output_of(mpiexec(3, ROOT / "scripts/tensor_parallel_mlp.py"))


def test_under_torchrun_it_says_how_to_launch():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = run([*torchrun, *rendezvous, ROOT / "tests/programs/checkpoint.py", "save", "unused"])
    assert job.returncode != 0 and "launch with `ringcoll run -n 2" in job.stderr
