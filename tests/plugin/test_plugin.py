"""Sessions that end early or hang, pytest's options, other plugins, and other projects."""

import re
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from launching import RINGCOLL, mpiexec, output_of, run

slow = pytest.mark.slow
HEAD = """
import os, sys, time, warnings
import pytest
from mpi4py import MPI
import ringcoll as rc
world = MPI.COMM_WORLD
rank = world.rank
"""
# Each rank's own exit status, which a launcher would not show.
WITH_STATUS = """
import os, sys, pytest
status = int(pytest.main(sys.argv[1:]))
open(f"status-{os.getpid()}", "w").write(str(status))
"""
TWO_FAIL = """
def test_a(): rc.barrier()
def test_b(): assert rank != 1; rc.barrier()
def test_c(): assert rank != 2; rc.barrier()
def test_d(): assert rc.allreduce(10) == 10 * world.size
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(tests, head=HEAD):
    Path("test_it.py").write_text(head + dedent(tests))


def session(*options, ranks=3):
    """Its output, and the exit status of all its ranks."""
    job = mpiexec(ranks, "-c", WITH_STATUS, "--tb=short", *options)
    output_of(job)
    statuses = [int(path.read_text()) for path in Path().glob("status-*")]
    for path in Path().glob("status-*"):
        path.unlink()
    assert statuses == statuses[:1] * ranks, job.stdout + job.stderr
    assert job.stdout.count("test session starts") == 1
    return job.stdout + job.stderr, statuses[0]


def test_stopping_at_the_first_failure_and_rerunning_it():
    write(TWO_FAIL)
    output, status = session("-x")
    assert status == 1 and "1 failed, 1 passed in" in output
    output, status = session("--lf", "-v")
    assert status == 1 and re.findall(r"::(\w+) [A-Z]+ ", output) == ["test_b"]


@slow
def test_failed_subtests_count_on_all_ranks():
    write("""
    @pytest.mark.parametrize("again", range(2))
    def test_a(subtests, again):
        with subtests.test(): assert rank != 1
    """)
    output, status = session("--maxfail=2")
    assert status == 1 and "stopping after 2 failures" in output


@slow
def test_a_conftest_may_add_the_rank_to_each_id():
    with_rank = "property(lambda item: f'{pytest.Item.nodeid.fget(item)}[rank {rank}]')"
    Path("conftest.py").write_text(f"{HEAD}pytest.Function.nodeid = {with_rank}")
    write(TWO_FAIL)
    output, status = session()
    assert status == 1 and "2 failed, 2 passed" in output


def test_ranks_that_collect_different_tests():
    write("""
    @pytest.mark.parametrize("n", [7 if rank == 2 else 5])
    def test_a(n): open("ran", "w")
    """)
    output, status = session()
    assert status == 2 and not Path("ran").exists()
    assert "ranks 0, 1 found test_it.py::test_a[5]" in output
    assert "rank 2 found test_it.py::test_a[7]" in output


@pytest.mark.parametrize("before", ["", pytest.param("rc.barrier()", marks=slow)])
def test_an_import_fails_on_one_rank(before):
    write(f"{before}\nassert rank != 1, 'planted'\nrc.barrier()\ndef test_a(): pass")
    output, status = session()
    assert status == 2 and "AssertionError: planted" in output and "rank 1 failed" in output


@pytest.mark.parametrize(
    ("ending", "expected", "phrase"),
    [
        ("pytest.exit('planted', 7)", 7, "planted"),
        pytest.param("raise KeyboardInterrupt", 2, "KeyboardInterrupt", marks=slow),
    ],
)
def test_one_rank_ends_the_session(ending, expected, phrase):
    write(f"""
    @pytest.fixture(scope="session")
    def total():
        yield rc.allreduce(1)
        open(f"total-{{rc.allreduce(10)}}", "w")
    def test_a(total):
        if rank == 1: {ending}
        rc.allreduce(1)
    def test_b(): open("ran", "w")
    """)
    output, status = session()
    assert status == expected and re.search(f"rank 1 has ended the session: .*{phrase}", output)
    assert [path.name for path in Path().glob("total-*")] == ["total-30"]
    assert not Path("ran").exists()


@slow
def test_a_rank_that_is_stuck_in_mpi_ends_the_job():
    write("""
    def test_a(): assert rank != 2, "earlier"
    def test_b():
        pair = world.Split(rank // 2)
        rc.barrier(pair)
        assert rank != 3, "planted"
        if rank == 0: world.recv(source=3)
        if rank == 1: rc.barrier(pair)
        if rank == 2: world.Ibarrier().Wait()
    """)
    job = mpiexec(4, "-m", "pytest", "--tb=short", "--junitxml=report.xml")
    assert job.returncode == 1
    for report in (job.stdout, Path("report.xml").read_text()):
        assert "rank 2 failed: AssertionError: earlier" in report
        assert "rank 3 failed: AssertionError: planted" in report
    assert re.search(r"ending the job, 1\d s after rank 3 has failed", job.stderr)
    assert re.findall(r"rank (\d): (stuck|waiting).*\n.*\n.*: (.*)", job.stderr) == [
        ("0", "stuck", "world.recv(source=3)"),
        ("1", "waiting", "rc.barrier(pair)"),
        ("2", "stuck", "world.Ibarrier().Wait()"),
    ]


@slow
def test_a_slow_rank_is_not_stuck_nor_is_one_that_waits_for_it():
    write("""
    def test_a():
        assert rank != 1, "planted"
        if rank == 0: world.recv(source=2)
        if rank == 2: time.sleep(12); world.send(None, 0)
    def test_b(): assert rc.allreduce(10) == 30
    """)
    output, status = session()
    assert status == 1 and "1 failed, 1 passed" in output and ": stuck" not in output
    assert "still waiting" in output and "rank 2: running, at" in output


@slow
def test_a_time_limit_ends_a_wait_in_mpi():
    write("""
    @pytest.mark.timeout(1)
    def test_a():
        if rank == 1: world.Barrier()
    """)
    job = mpiexec(2, "-m", "pytest")
    assert job.returncode == 1 and "1 failed" in job.stdout
    assert "time limit ran out" in job.stderr and "rank 1: stuck" in job.stderr


def test_the_report_is_whole_under_ringcoll_run():
    write(TWO_FAIL + "def test_e(): warnings.warn(f'of rank {rank // 2 * 2}')")
    Path("conftest.py").write_text(
        "import os, time\n"
        "def pytest_terminal_summary(): time.sleep(3 * (os.environ['RANK'] == '0'))"
    )
    job = run([*RINGCOLL, "run", "-n", "3", sys.executable, "-m", "pytest"])
    assert job.returncode == 1 and job.stdout.count("2 failed, 3 passed, 2 warnings") == 1
    assert "UserWarning: of rank 0" in job.stdout
    assert "on rank 2, UserWarning: of rank 2" in job.stdout


@pytest.mark.parametrize("is_doctest", [False, pytest.param(True, marks=slow)])
def test_a_test_that_imports_ringcoll_only_when_it_runs(is_doctest):
    if is_doctest:
        Path("test_it.txt").write_text(">>> import ringcoll as rc\n>>> rc.rank()\n0\n")
    else:
        write("def test_a():\n    import ringcoll as rc\n    assert rc.rank() != 1", head="")
    assert session(ranks=2)[1] == 1


@slow
def test_tests_that_finalize_mpi():
    write("""
    @pytest.fixture(scope="session", autouse=True)
    def finalize():
        yield
        MPI.Finalize()
    def test_a(): assert rank != 1
    def test_b(): rc.barrier()
    """)
    output, status = session()
    assert status == 1 and "1 failed, 1 passed" in output


@pytest.mark.parametrize("ranks", [0, 2])
def test_another_project_is_left_alone(ranks):
    tests = """
    import sys
    def test_a():
        assert not {"ringcoll", "mpi4py"} & set(sys.modules)
    """
    write(tests, head="")
    outputs = []
    for options in ((), ("-p", "no:ringcoll")):
        words = "-m", "pytest", "-q", *options
        output = output_of(mpiexec(ranks, *words) if ranks else run([sys.executable, *words]))
        outputs.append(sorted(re.sub(r"\d+\.\d+s", "", output)))  # mpiexec may mix the lines
    assert outputs[0] == outputs[1] and output.count("1 passed") == max(ranks, 1)


def test_one_rank_alone_starts_no_mpi():
    write("import sys, ringcoll\ndef test_a(): assert 'mpi4py.MPI' not in sys.modules", head="")
    output_of(mpiexec(1, "-m", "pytest"))


def test_it_can_be_turned_off():
    write("def test_a(): rc.barrier()")
    assert output_of(mpiexec(2, "-m", "pytest", "-p", "no:ringcoll")).count("1 passed") == 2


@slow
def test_beside_mpi_pytest():
    if not (plugins := Path(sys.prefix, "mpi-pytest")).exists():
        pytest.skip("`make test-slow` installs it")
    write(TWO_FAIL.replace("def ", "@pytest.mark.parallel(3)\ndef "))
    variables = {"PYTHONPATH": str(plugins), "PYTEST_ADDOPTS": "-p no:mpi"}
    launched = mpiexec(3, "-m", "pytest", "test_it.py", **variables)
    forked = run([sys.executable, "-m", "pytest", "test_it.py"], **variables)
    for job in (launched, forked):
        assert "2 failed, 2 passed" in job.stdout, job.stdout + job.stderr
        assert "rank 2 failed: assert 2 != 2" in job.stdout


@slow
def test_torchs_and_horovods_rings_are_in_step_again():
    pytest.importorskip("torch")
    write("""
    import torch, torch.distributed as dist
    import ringcoll.torch, ringcoll.horovod.torch as hvd
    dist.init_process_group("ringcoll", init_method="mpi://")
    hvd.init()
    one = torch.ones(1)

    @pytest.fixture(autouse=True)
    def in_step():
        yield
        dist.all_reduce(total := 10 * one)
        assert total == 30 == hvd.synchronize(hvd.allreduce_async(10 * one, op=hvd.Sum))
        dist.send(10 * one, 1) if rank == 0 else rank == 1 and dist.recv(total, 0)
        assert rank != 1 or total == 10

    @pytest.mark.parametrize("call", [
        lambda: dist.all_reduce(one.clone()),
        lambda: dist.send(one, 1) if rank == 0 else None,
        lambda: dist.recv(one.clone(), 1),
        lambda: hvd.allreduce(one),
        lambda: hvd.allreduce_async(one),
        lambda: hvd.allreduce(one, name='other'),
    ])
    def test_a(call):
        if rank == 1 and "other" in call.__code__.co_consts: hvd.allreduce_async(one)
        if rank == 1: pytest.skip()
        call()
    """)
    output, status = session()
    assert status == 0 and " 6 skipped" in output, output
