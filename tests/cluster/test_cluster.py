"""Jobs under real ssh and Slurm, on one cluster of pretend hosts."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launching import RINGCOLL, ROOT, output_of, run
from live_job import HOROVODRUN, POPRUN, RUN, live_job, python, side_by_side
from pretend_cluster import pretend_cluster, unavailable

from ringcoll._launch.mpiexec import MPICH, OPEN_MPI, find_mpiexec

pytestmark = pytest.mark.slow
SALLOC = "salloc", "--quiet", "--nodes=2"
REPORT = python("""
import json, os
from mpi4py import MPI
reports = MPI.COMM_WORLD.gather(dict(os.environ, host=os.uname().nodename, cwd=os.getcwd()))
if reports:
    print(json.dumps(reports))
""")


@pytest.fixture(scope="module")
def cluster():
    if reason := unavailable():
        pytest.skip(reason)
    with pretend_cluster(2) as cluster:
        yield cluster


def reports(job):
    return json.loads(output_of(job).removeprefix("[1,0]<stdout>:"))


def test_the_manuals_script_trains(cluster, tmp_path):
    pytest.importorskip("torch")
    script, log = ROOT / "scripts/examples/train.sbatch", tmp_path / "log"
    assert script.read_text() in (ROOT / "docs/running.md").read_text()
    command = ["sbatch", "--wait", "--output", log, script]
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    job = run(cluster.command(command, folder=ROOT), timeout=240, PATH=path)
    output = log.read_text()
    assert job.returncode == 0, output
    accuracies = re.findall(r"accuracy (.*)%", output)
    assert accuracies and min(map(float, accuracies)) > 95
    first, last = map(float, re.findall(r"loss (\S+)", output)[-2:])
    assert last < first and "median step on ringcoll" in output


def test_a_rank_that_misses_the_first_call_is_named_on_every_node(cluster):
    code = "import time, ringcoll as rc; time.sleep(8 * (rc.rank() == 1)); rc.Ring(timeout=2)"
    job = run(cluster.command([*SALLOC, "--ntasks=3", *RUN, sys.executable, "-c", code]))
    errors = re.findall(r"^ringcoll\.RingTimeoutError: .*", job.stderr, re.M)
    assert errors and all("rank 1 has not arrived" in error for error in errors), job.stderr


def test_launchers_take_the_allocation(cluster):
    def check(slurm, launcher, nodes, **variables):
        seen = reports(run(cluster.command([*SALLOC, *slurm, *launcher, *REPORT]), **variables))
        assert [each["host"] for each in seen] == [f"node{n}" for n in nodes]
        assert [each["SLURMD_NODENAME"] for each in seen] == [f"node{n}" for n in nodes]
        assert {each["MASTER_ADDR"] for each in seen} == {"node1"}

    side_by_side(
        check,
        (["--ntasks=3"], RUN, "112"),
        ([], (HOROVODRUN, "-np", "4"), "1122"),
        ([], (POPRUN, "--num-instances", "2"), "12"),
    )
    # As on a site whose default is PMIx.
    check(["--cpus-per-task=2"], (*RUN, "--host", "node2:2,node1:1"), "122", SLURM_MPI_TYPE="pmix")


@pytest.mark.parametrize(
    "submit",
    [["sbatch", "--export=NONE"], ["srun", "--nodelist=node1", "sbatch"]],
    ids=["with no variables", "from a step"],
)
def test_other_ways_to_submit(cluster, tmp_path, submit):
    log, script = tmp_path / "log", shlex.join(["exec", *RUN, "hostname"])
    flags = "--wait", "--nodes=2", "--output", log, "--wrap", script
    job = run(cluster.command([*submit, *flags]))
    assert (job.returncode, sorted(log.read_text().split())) == (0, ["node1", "node2"])


def test_a_script_submitted_from_a_step_is_no_rank_of_it(cluster, tmp_path):
    script = shlex.join([sys.executable, "-c", "import ringcoll as rc; print(rc.allreduce(1))"])
    submit = ["sbatch", "--wait", "--output", tmp_path / "log", "--wrap", script]
    output_of(run(cluster.command(["env", "SLURM_STEP_NUM_TASKS=2", *submit])))
    assert (tmp_path / "log").read_text() == "1\n"


def test_a_launcher_that_srun_starts_on_each_node(cluster):
    srun = "srun", "--nodes=2"
    job = run(cluster.command([*srun, *RINGCOLL, "torchrun", "--nnodes=2", "train.py"]))
    assert job.returncode == 1 and "Leave out `srun`" in job.stderr
    job = run(cluster.command([*srun, *RUN, "--host", "localhost:1", "hostname"]))
    assert sorted(output_of(job).split()) == ["node1", "node2"]


def test_doctor_names_sruns_flag(cluster):
    if not Path("/usr/lib", f"{os.uname().machine}-linux-gnu/pmix2/lib/libpmix.so").exists():
        pytest.skip("srun --mpi=pmix needs libpmix-dev")
    output = output_of(run(cluster.command([*RINGCOLL, "doctor", "--host", "node1:2,node2:1"])))
    assert "node1:2,node2:1" in output and "3 ranks, correct" in output
    right = re.search(r"--mpi=\w+", output)[0]
    (wrong,) = {"--mpi=pmix", "--mpi=pmi2"} - {right}
    works, fails = (
        run(cluster.command(["srun", "--nodes=2", flag, *RINGCOLL, "doctor"]))
        for flag in (right, wrong)
    )
    assert "2 ranks, correct" in output_of(works)
    if find_mpiexec().family in (MPICH, OPEN_MPI):  # Intel MPI takes both
        assert fails.returncode and f"use `srun {right}`" in fails.stderr


def test_variables_and_the_working_directory_reach_other_hosts(cluster, tmp_path):
    value = "a;b,c 'd'\ne=$f"
    command = cluster.command([*RUN, "--host", "localhost,node1", *REPORT], folder=tmp_path)
    seen = reports(run(command, DATA=value))
    facts = [(each["host"], each.get("DATA"), each["cwd"], each["MASTER_ADDR"]) for each in seen]
    assert facts == [(host, value, str(tmp_path), "login") for host in ("login", "node1")]


def test_a_working_directory_that_another_host_lacks(cluster):
    subprocess.run(cluster.command(["mkdir", "/run/mine"]), check=True)
    job = run(cluster.command([*RUN, "--host", "node1", "pwd"], folder="/run/mine"))
    assert job.returncode and not job.stdout
    assert "working directory '/run/mine' on node1: No such file" in job.stderr


def test_a_rank_on_another_host_saves_when_one_fails(cluster):
    code = """
import signal, sys, time
from mpi4py import MPI
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), sys.exit()))
for _ in range(3):  # Intel MPI leaves the first before its messages have gone
    MPI.COMM_WORLD.Barrier()
time.sleep(999) if MPI.COMM_WORLD.rank else sys.exit(5)
"""
    job = run(cluster.command([*SALLOC, *RUN, *python(code)]))
    assert (job.returncode, job.stdout) == (5, "saved\n"), job.stderr


def test_no_ssh_outlives_the_launcher_after_a_cut_link(cluster):
    code = "import time; print('ready'); time.sleep(999)"
    command = cluster.command([*RUN, "--host", "login,node2", *python(code)])
    with live_job(*command, variables={"RINGCOLL_GRACE": "0.1"}) as job:
        job.expect("ready", 2)
        with cluster.cut("node2"):
            job.signal_launcher(signal.SIGTERM)
            job.wait_until(lambda: job.process.poll() is not None)
            assert job.process.returncode == 128 + signal.SIGTERM
            job.wait_until(lambda: "ssh" not in cluster.programs_on("login"))
