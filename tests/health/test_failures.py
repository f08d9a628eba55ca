"""Jobs in which a rank leaves, stops or is killed: first, in the middle and last."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from launching import RINGCOLL, ROOT, TWO_HOSTS, mpiexec, output_of, run
from soak_faults import processes_marked

FAULTY = ROOT / "tests/programs/faulty.py"


PATHS = {
    "shm": {"RINGCOLL_LINK": "shm", "RINGCOLL_SINGLE_COPY": "never"},
    "single-copy": {"RINGCOLL_SINGLE_COPY": "always"},
    "mpi": {"RINGCOLL_LINK": "mpi"},
    "shm+mpi": TWO_HOSTS,
}
QUICK = ("single-copy", "direct")


@pytest.fixture(
    params=[
        pytest.param(path, marks=() if path == QUICK else pytest.mark.slow, id="-".join(path))
        for path in product(PATHS, ["ring", "direct"])
    ]
)
def each_link(request, monkeypatch):
    link, algorithm = request.param
    if link != "mpi":
        request.getfixturevalue("mpich" if link == "shm+mpi" else "extension")
    if link == "single-copy" and not ranks_may_read_each_other():
        pytest.skip("this system forbids process_vm_readv")
    for name, value in (PATHS[link] | {"RINGCOLL_ALGORITHM": algorithm}).items():
        monkeypatch.setenv(name, value)


@cache
def ranks_may_read_each_other():
    job = mpiexec(2, "-c", "import ringcoll; ringcoll.Ring(single_copy='always')")
    return "process_vm_readv cannot read" not in job.stderr


def reports(job):
    return [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]


def with_each_culprit(start):
    with ThreadPoolExecutor(3) as pool:
        return list(enumerate(pool.map(start, "012")))


def assert_blamed(job, culprit, error, *phrases, may_wake=False):
    assert job.returncode != 0
    blames = [report for report in reports(job) if "error" in report]
    reporters = {report["rank"] for report in blames} - ({culprit} if may_wake else set())
    assert reporters == {0, 1, 2} - {culprit}, job.stderr
    for blame in blames:
        assert (blame["error"], blame["ranks"]) == (error, [culprit])
        for phrase in (f"rank {culprit} ", "allreduce 'grads'", "faulty.py:", *phrases):
            assert phrase in blame["message"]


@pytest.mark.parametrize(
    ("fault", "when", "phrase"),
    [
        ("exit0", "later", "exited"),
        ("return", "later", "exited"),
        ("finalize", "later", "finalized MPI"),
        ("raise", "first", "raised KeyError: 'the first error'"),
        ("finalize", "first", "finalized MPI"),
    ],
)
def test_a_rank_leaves(fault, when, phrase):
    for culprit, job in with_each_culprit(lambda rank: mpiexec(3, FAULTY, fault, rank, when)):
        assert_blamed(job, culprit, "PeerError", phrase)
        times = [report["time"] for report in reports(job)]
        assert max(times) - min(times) < 2


@pytest.mark.parametrize(
    ("when", "phrases"),
    [
        ("first", ["not arrived"]),
        ("later", ["not arrived", "No output has been written"]),
    ],
)
def test_a_rank_is_stopped(when, phrases):
    def start(rank):
        return mpiexec(3, FAULTY, "SIGSTOP", rank, when, RINGCOLL_TIMEOUT="2", timeout=40)

    for culprit, job in with_each_culprit(start):
        # Open MPI wakes a stopped rank before ending it, so the culprit may report the verdict too.
        assert_blamed(job, culprit, "RingTimeoutError", *phrases, may_wake=True)


def assert_nothing_left(mark, files_before):
    deadline = time.monotonic() + 3
    while processes_marked(mark) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not processes_marked(mark)
    assert set(Path("/dev/shm").iterdir()) <= files_before


def test_failures_on_each_link(each_link):
    test_a_rank_leaves("raise", "later", "raised KeyError: 'the first error'")
    test_a_rank_is_stopped("transfer", ["mid-transfer", "half written"])


def test_a_rank_is_killed(each_link):
    mark, files = uuid.uuid4().hex, set(Path("/dev/shm").iterdir())

    def start(rank):
        command = [*RINGCOLL, "run", "-n", "3", FAULTY, "SIGKILL", rank, "transfer"]
        return run(command, MARK=mark), time.time()

    for culprit, (job, ended) in with_each_culprit(start):
        assert job.returncode == 128 + signal.SIGKILL
        assert f"rank {culprit} failed first" in job.stderr
        assert ended - reports(job)[0]["time"] < 5
    assert_nothing_left(mark, files)


@pytest.mark.parametrize("culprit", "012")
def test_ctrl_c(culprit):
    mark, files = uuid.uuid4().hex, set(Path("/dev/shm").iterdir())
    command = [*RINGCOLL, "run", "-n", "3", FAULTY, "sleep", culprit, "later"]
    options = {"env": os.environ | {"MARK": mark}, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0, **options) as job:
        job.stdout.readline()
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(5) == 128 + signal.SIGINT
    assert_nothing_left(mark, files)


@pytest.mark.parametrize("when", ["first", "later"])
def test_the_launcher_returns_the_first_failures_status(when):
    job = run([*RINGCOLL, "run", "-n", "3", FAULTY, "exit3", "1", when])
    assert_blamed(job, 1, "PeerError")
    assert job.returncode == 3


def test_leaving_after_ones_part_is_no_error():
    code = """
import time, numpy as np, ringcoll as rc
from mpi4py import MPI
rest = MPI.COMM_WORLD.Split(rc.rank() > 0)
x = rc.broadcast(np.full(1_000_000, rc.rank() + 5))
if rc.rank() == 2:
    time.sleep(1.5)
if rc.rank() > 0:
    assert rc.allreduce(x[-1], comm=rest) == 10
"""
    job = mpiexec(3, "-c", code)
    assert (job.returncode, job.stdout, job.stderr) == (0, "", "")


def test_leaving_while_another_rank_finishes_making_the_ring_is_no_error():
    code = """
import sys, time, ringcoll as rc
from ringcoll._health.deadlines import Waiter

def lag(frame, event, _):
    # Rank 1 is woken just after each of set-up's messages has arrived, as on a busy machine.
    if event == "return" and frame.f_code is Waiter.wait.__code__ and rc.rank() == 1:
        time.sleep(0.3)
        frame.f_locals["self"].idle(time.monotonic(), None)

sys.setprofile(lag)
rc.Ring()
"""
    job = mpiexec(2, "-c", code)
    assert (job.returncode, job.stderr) == (0, "")


def test_forked_children_leave_the_ring_alone():
    code = """
import multiprocessing, os, sys, ringcoll as rc
rc.barrier()
worker = multiprocessing.get_context("fork").Process(target=len, args=("",))
worker.start()
worker.join()
if rc.rank() == 0:
    if not (child := os.fork()):
        try:
            rc.barrier()
        except rc.RingError as error:
            sys.exit(7 if "fork" in str(error) else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
assert rc.allreduce(1) == 2
"""
    assert mpiexec(2, "-c", code, timeout=30).returncode == 0


def test_the_user_may_start_and_finalize_mpi():
    code = """
import mpi4py, ringcoll as rc
mpi4py.rc.initialize = False
from mpi4py import MPI
MPI.Init()
assert rc.allreduce(1) == 2
MPI.Finalize()
try:
    rc.allreduce(1)
except rc.RingError as error:
    print(error)
"""
    assert output_of(mpiexec(2, "-c", code)).count("finalized MPI") == 2


@pytest.mark.slow
def test_a_short_soak():
    soak = [sys.executable, ROOT / "scripts/tools/soak_faults.py", "--faults=20", "--caught=400"]
    output = output_of(run(soak, 400))
    assert "0 bad endings" in output and "caught interrupt" in output
    output = output_of(
        mpiexec(3, ROOT / "scripts/tools/soak_calls.py", "--calls=30000", "--shapes=1000")
    )
    assert " 0 wrong" in output


def test_a_rank_that_is_late_to_start_mpi():
    code = """
import os, time, ringcoll as rc
time.sleep(1.5 * int(os.environ["RANK"]))
rc.barrier()
"""
    job = run([*RINGCOLL, "run", "-n", "2", sys.executable, "-c", code], RINGCOLL_WARN_AFTER="0.5")
    assert job.returncode == 0 and "MPI is still starting after 0.5 s" in job.stderr


def test_helper_processes_know_their_rank_and_start_no_mpi():
    assert output_of(mpiexec(2, ROOT / "tests/programs/pools.py", timeout=90)).count("ok") == 2


def test_time_spent_suspended_does_not_count():
    code = """
import os, time, ringcoll as rc
ring = rc.Ring(timeout=2)
print(os.getpid())
for _ in range(80 * rc.rank()):
    time.sleep(0.01)
rc.barrier(ring)
"""
    command = [*RINGCOLL, "run", "-n", "2", sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as job:
        ranks = [int(job.stdout.readline()) for _ in range(2)]
        for number, pause in ((signal.SIGSTOP, 0.1), (signal.SIGCONT, 2.5)):
            time.sleep(pause)
            for pid in ranks:
                os.kill(pid, number)
        assert job.wait(30) == 0
