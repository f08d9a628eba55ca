"""The torch.distributed backend, on real ranks."""

import pytest
from launching import RINGCOLL, ROOT, TORCHRUN, mpiexec, output_of, run, run_on_ranks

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
def test_on_ranks_that_torchrun_has_started(extension):
    options = "-m", "pytest", "-p", "no:cacheprovider", "--with-mpi", "-q", "--tb=short"
    # The slow ones and most of test_training.py know nothing of how a ring was made.
    chosen = ROOT / "tests/ranks/torch", "-k", "not test_training or ddp_no_sync or fsdp2"
    job = run([*TORCHRUN, "--nproc-per-node=3", *options, *chosen], timeout=600)
    assert output_of(job).count(" passed") == 3
