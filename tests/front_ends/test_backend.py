"""The torch.distributed backend, on real ranks."""

import sys

import pytest
from launching import RINGCOLL, ROOT, mpiexec, output_of, run, run_on_ranks

pytest.importorskip("torch")


def test_on_ranks():
    run_on_ranks(3, ROOT / "tests/ranks/torch")


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_on_ranks_with_the_slow_cases(ranks):
    run_on_ranks(ranks, ROOT / "tests/ranks/torch", "-m", "slow or not slow")


@pytest.mark.slow
def test_messages_move_where_mpi_needs_both_ends_to_help():
    """Without shared memory, a large message stalls unless its sender keeps calling MPI."""
    variables = {"MPIR_CVAR_NOLOCAL": "1", "OMPI_MCA_btl": "self,tcp"}
    # MPICH then shows two hosts, where mpi:// has no store for Gloo.
    run_on_ranks(2, ROOT / "tests/ranks/torch/test_messages.py", "-k", "not gloo", **variables)


@pytest.mark.slow
def test_a_checkpoint_saved_on_two_ranks_loads_on_three(tmp_path):
    for action, ranks in (("save", 2), ("load", 3)):
        program = (ROOT / "tests/programs/checkpoint.py", action, tmp_path)
        assert output_of(run([*RINGCOLL, "run", "-n", str(ranks), *program])) == "ok\n" * ranks


@pytest.mark.slow
def test_the_tensor_parallel_example():
    assert "weights within" in output_of(
        mpiexec(3, ROOT / "scripts/examples/tensor_parallel_mlp.py")
    )


@pytest.mark.slow
def test_under_torchrun_it_says_how_to_launch():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = run([*torchrun, *rendezvous, ROOT / "tests/programs/checkpoint.py", "save", "unused"])
    assert job.returncode != 0 and "launch with `ringcoll run -n 2" in job.stderr
    assert "write `ringcoll torchrun` in place of `torchrun`" in job.stderr
