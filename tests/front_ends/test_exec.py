"""Launchers that know nothing of MPI, under `ringcoll exec` and with the backend named."""

import json
import signal
import sys

import pytest
from launching import RINGCOLL, ROOT, TORCHRUN, output_of, run

EXEC = *RINGCOLL, "exec"
PROGRAMS = ROOT / "tests/programs"
QUIET = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
NO_MPI = QUIET | {"MPI4PY_LIBMPI": "/nonexistent"}  # mpi4py then finds no library
ACCELERATE = sys.executable, "-m", "accelerate.commands.launch", "--main_process_port=0"
slow = pytest.mark.slow


def test_the_command_is_the_process(tmp_path):
    words = ["--mpi-args", "-n", "a b", "", "$HOME", "--"]
    assert output_of(run([*EXEC, "printf", "[%s]", *words])) == "".join(f"[{w}]" for w in words)
    assert run([*EXEC, "--", "sh", "-c", "exit 7"]).returncode == 7
    assert run([*EXEC, "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    (script := tmp_path / "train.py").write_text("import sys; print('ringcoll' in sys.modules)")
    assert output_of(run([*EXEC, script], PYTHONPATH=str(tmp_path))).endswith("theirs\nFalse\n")


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [([], 1, "no command"), (["no-such"], 127, "cannot run 'no-such'"), (["/"], 126, "cannot run")],
)
def test_a_command_that_cannot_run(words, status, text):
    job = run([*EXEC, *words])
    assert job.returncode == status and text in job.stderr


def test_torchs_entry_point_registers_the_backend():
    pytest.importorskip("torch")
    code = """
import importlib.metadata, torch.distributed as dist
importlib.metadata.entry_points(group="torch.distributed.backends")["ringcoll"].load()()
dist.init_process_group("ringcoll", store=dist.HashStore(), rank=0, world_size=1)
print(dist.group.WORLD.name())
"""
    assert output_of(run([sys.executable, "-c", code])) == "ringcoll\n"


WAYS = "env", "tcp", "file", "store"


def test_the_backend_starts_in_each_way_and_names_a_killed_rank(tmp_path, extension):
    pytest.importorskip("torch")
    job = run([sys.executable, PROGRAMS / "backend_without_mpi.py", tmp_path, "ringcoll"], **NO_MPI)
    expected = [f"{way} ringcoll ringcoll ringcoll 6 100000.0" for way in WAYS]
    assert output_of(job).splitlines() == [*expected, "lost [2]", "lost [2]"], job.stderr


@slow
def test_a_group_that_spans_hosts_stays_on_gloo_with_one_line(tmp_path):
    pytest.importorskip("torch")
    job = run([*EXEC, PROGRAMS / "backend_without_mpi.py", tmp_path, "gloo", "elsewhere"], **NO_MPI)
    expected = [f"{way} gloo ringcoll gloo 6 100000.0" for way in WAYS]
    assert output_of(job).splitlines() == expected, job.stderr
    assert job.stderr.count("stays on Gloo, because the ranks cannot share memory") == 2 * len(WAYS)


@slow
@pytest.mark.parametrize(
    ("library", "launcher", "program", "ranks"),
    [
        ("torch", [sys.executable], ["plain_ddp.py", "spawn"], 3),
        ("torch", [*TORCHRUN, "--nproc-per-node=3"], ["plain_ddp.py"], 3),
        ("lightning", [sys.executable], ["trainers.py", "with_lightning"], 2),
        # That flag is its way to several processes on one host, with or without GPUs.
        (
            "accelerate",
            [*ACCELERATE, "--multi_gpu", "--num_processes=2"],
            ["trainers.py", "with_accelerate"],
            2,
        ),
    ],
    ids=["spawn", "torchrun with a restart", "lightning", "accelerate"],
)
def test_an_unedited_script_gives_gloos_losses(library, launcher, program, ranks, tmp_path):
    pytest.importorskip(library)
    reports = {}
    for carrier, prefix in (("gloo", ()), ("ringcoll", EXEC)):
        (folder := tmp_path / carrier).mkdir()
        command = [*prefix, *launcher, PROGRAMS / program[0], folder, *program[1:]]
        # After a restart, Gloo itself may connect to the old addresses in torchrun's store.
        variables = NO_MPI | {"PET_MAX_RESTARTS": "1"} if prefix else QUIET
        output_of(job := run(command, timeout=200, **variables))
        assert ("exitcode: -9" in job.stderr) == bool(prefix and program == ["plain_ddp.py"])
        texts = [(folder / f"{rank}.json").read_text() for rank in range(ranks)]
        reports[carrier] = [each for text in texts for each in json.loads(text).values()]
        assert [each["carrier"] for each in reports[carrier]] == [carrier] * ranks
    for theirs, ours in zip(*reports.values()):
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)
        assert len(set(ours["losses"])) >= 6


@slow
def test_the_functions_and_jax_join_a_torchrun_job():
    pytest.importorskip("jax")
    code = """
import os, jax, ringcoll as rc, ringcoll.jax as rj
total = jax.jit(rj.allreduce)(jax.numpy.float32(rc.rank()))
os.write(1, f"{rc.size()} {total} {rc.allreduce(rc.rank())}\\n".encode())
"""
    job = run(
        [*TORCHRUN, "--nproc-per-node=3", "--no-python", sys.executable, "-c", code], **NO_MPI
    )
    assert output_of(job) == "3 3.0 3\n" * 3
