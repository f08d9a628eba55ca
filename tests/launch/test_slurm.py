"""What the launchers make of Slurm's variables. tests/cluster has the jobs under real Slurm."""

import pytest

from ringcoll._cli import main
from ringcoll._launch import Launch, starter_for
from ringcoll._launch.mpiexec import INTEL_MPI, find_mpiexec
from ringcoll.horovod._elastic.rules import Elastic, checked

pytestmark = pytest.mark.skipif(find_mpiexec().family == INTEL_MPI, reason="it has no host:count")


@pytest.fixture(autouse=True)
def allocation(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "a[1-2],b03,r[1]n[09]")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "2(x3),1")
    monkeypatch.setenv("SLURM_JOB_CPUS_PER_NODE", "8,6(x3)")


@pytest.fixture
def in_step(monkeypatch):
    def enter(tasks):
        monkeypatch.setenv("SLURM_STEP_NODELIST", "a2")
        monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", tasks)
        monkeypatch.setenv("SLURM_STEP_NUM_TASKS", tasks)

    return enter


@pytest.fixture
def dry_run(capsys):
    def output(words):
        command, *flags = words.split()
        main([command, "--dry-run", *flags, "train.py"])
        return "".join(capsys.readouterr())

    return output


@pytest.mark.parametrize(
    ("words", "part"),
    [
        ("run", " a1:2,a2:2,b03:2,r1n09:1 "),
        ("run -n 3", " a1:2,a2:1 "),
        ("run -n 14", " a1:4,a2:4,b03:4,r1n09:2 "),
        ("run --host b03:3,a1:1", " a1:1,b03:3 "),
        ("torchrun", " a1:2,a2:2,b03:2,r1n09:1 "),
        ("torchrun --nnodes 2 --nproc-per-node 4", " a1:4,a2:4 "),
        ("torchrun --nnodes 1:2 --nproc-per-node cpu", " a1:8,a2:6 "),
        ("torchrun --standalone --nproc-per-node 3", " a1:3 "),
        ("torchrun --nnodes 2", "MASTER_ADDR=a1 "),
        ("torchrun --nnodes 5", "--nnodes is 5, but the allocation has 4"),
    ],
)
def test_hosts_come_from_the_allocation(dry_run, words, part):
    assert part in dry_run(words)


def test_other_launchers_use_it_too():
    assert starter_for(Launch(["x"], 3)).environment["MASTER_ADDR"] == "a1"
    hosts = checked(Launch(["x"], 2), Elastic(min_np=2)).hosts
    assert hosts == {"a1": 2, "a2": 2, "b03": 2, "r1n09": 1}


def test_hosts_in_mpiexecs_own_flags_stand(dry_run):
    assert "a1" not in dry_run("run -n 2 --mpi-args=--hostfile=mine")


def test_a_step_of_one_task_has_its_own_node(dry_run, in_step):
    in_step("1")
    assert " a2:4 " in dry_run("run -n 4")


def test_a_step_on_another_jobs_node_is_ignored(dry_run, in_step, monkeypatch):
    in_step("2")
    monkeypatch.setenv("SLURM_STEP_NODELIST", "c1")
    assert " a1:2,a2:2,b03:2,r1n09:1 " in dry_run("run")


def test_a_step_of_several_tasks(dry_run, in_step, monkeypatch):
    in_step("2")
    for words in ("run", "run --host a1,a2", "torchrun --nnodes 2 --node-rank 1"):
        assert "Leave out `srun`" in dry_run(words)
    assert " localhost:2 " in dry_run("run --host localhost:2")
    monkeypatch.setenv("SLURM_PTY_PORT", "1")
    assert " a2:2 " in dry_run("run")


@pytest.mark.parametrize("counts", ["2", "2(x4),x", ""])
def test_counts_that_do_not_fit(dry_run, monkeypatch, counts):
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", counts)
    assert "does not give a count for each node" in dry_run("run")
