"""The world of a job that torchrun's variables describe. front_ends/test_exec.py has torchrun."""

import json
import sys

import pytest
from launching import ROOT, output_of, run

WITHOUT_MPI = sys.executable, ROOT / "scripts/tools/without_mpi.py"


@pytest.mark.parametrize("ranks", ["2", "3"])
def test_results_have_the_bits_that_they_have_under_mpi(ranks):
    recorded = json.loads((ROOT / "tests/programs/digests.json").read_text())[ranks]
    job = run([*WITHOUT_MPI, ranks, ROOT / "tests/programs/digests.py"])
    assert json.loads(output_of(job)) == recorded


def test_a_ranks_helpers_are_not_taken_for_ranks():
    assert output_of(run([*WITHOUT_MPI, "2", ROOT / "tests/programs/pools.py"])).count("ok") == 2


def test_reset_and_ring_work_and_leave_no_files(tmp_path):
    code = """
import sys, ringcoll as rc
rc.barrier(), rc.reset()
assert rc.allreduce(1) == rc.allreduce(1, comm=rc.Ring()) == rc.size() == 3
assert "mpi4py.MPI" not in sys.modules and "torch" not in sys.modules
"""
    output_of(run([*WITHOUT_MPI, "3", "-c", code], TMPDIR=str(tmp_path)))
    assert not list(tmp_path.iterdir())


def test_an_exception_is_named_on_the_others():
    code = "import ringcoll as rc; rc.barrier(); {0: 0, 2: 0}[rc.rank()]; rc.barrier()"
    assert run([*WITHOUT_MPI, "3", "-c", code]).stderr.count("rank 1 raised KeyError: 1") == 2


def test_a_job_on_several_hosts_is_told_to_use_mpi():
    job = run(
        [*WITHOUT_MPI, "2", "-c", "import ringcoll as rc; rc.barrier()"], LOCAL_WORLD_SIZE="1"
    )
    assert job.stderr.count("write `ringcoll torchrun` in place of `torchrun`") == 2


def test_a_tool_that_a_rank_starts_early_is_no_rank_but_its_next_program_is():
    code = """
import os, subprocess, sys, ringcoll
call = [sys.executable, "-c", "import ringcoll as rc; print(rc.allreduce(1))"]
assert b"fork or helper" in subprocess.run(call, stderr=subprocess.PIPE).stderr
os.execv(sys.executable, call)
"""
    assert output_of(run([*WITHOUT_MPI, "2", "-c", code])).split() == ["2", "2"]


def test_a_job_removes_what_a_killed_one_has_left(tmp_path):
    code = "import signal, ringcoll as rc; signal.alarm(1); rc.rank() or rc.barrier()"
    assert run([*WITHOUT_MPI, "2", "-c", code], TMPDIR=str(tmp_path)).returncode
    assert list(tmp_path.iterdir())
    code = "import ringcoll as rc; rc.barrier()"
    output_of(run([*WITHOUT_MPI, "2", "-c", code], TMPDIR=str(tmp_path)))
    assert not list(tmp_path.iterdir())
