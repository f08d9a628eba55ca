"""Unedited mpi4py programs under the flag."""

import json
import re
import sys

import pytest
from launching import RINGCOLL, ROOT, mpiexec, output_of, run, run_on_ranks

FLAG = "-m", "ringcoll.mpi4py"
HEAD = "from mpi4py import MPI; world = MPI.COMM_WORLD; rank = world.rank\n"
PROGRAM = """
import copy, pickle, sys
import mpi4py
mpi4py.rc(initialize=False, finalize=False)
from mpi4py import MPI
world = MPI.COMM_WORLD
assert "numpy" not in sys.modules and not MPI.Is_initialized()
MPI.Init()
assert pickle.loads(pickle.dumps(world)) is copy.deepcopy(world) is world
assert pickle.loads(pickle.dumps(MPI.Intracomm(world))) == world
world.free()
import numpy as np
x, pair = np.arange(4.0) + world.rank, MPI.DOUBLE.Create_contiguous(2).Commit()
y = np.empty(4 * world.size)
for _ in range(3):
    world.Allgather(x, y)
world.Allgather([x, pair] if world.rank else x, y)
world.Bcast(root=0, buf=x)
line = [__name__, sys.argv[1:], y.tolist(), world.allreduce([world.rank]), world.allreduce(2)]
if world.rank == 0:
    print(line)
pair.Free()
MPI.Finalize()
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "solver.py").write_text(PROGRAM)


def test_a_program_prints_the_same_and_gets_its_report(script):
    plain = output_of(mpiexec(3, "solver.py", "--report"))
    options = "--mpi4py", "--report", "--trace", "trace.json"
    job = run([*RINGCOLL, "run", "-n", "3", *options, "solver.py", "--report"])
    assert output_of(job) == plain and plain.startswith("['__main__', ['--report'], [0.0")
    report = re.sub(r" +\d+\.\d{4} +", " ", re.sub(" +", " ", job.stderr))
    assert report.count("the collectives, summed over 3 ranks") == 1
    reasons = "2 a derived datatype, or one that NumPy lacks\n 1 another rank's arguments"
    assert f"Allgather 12 384 25%\n {reasons}\n" in report
    assert "Bcast 3 96 100%\n 3 MPI lets a rank run ahead\n" in report
    assert re.search(r"allreduce 6 \d+ 50%\n 3 this list needs Python's own operator", report)
    with open("trace.json") as file:
        assert "Allgather" in {event["name"] for event in json.load(file)}


@pytest.mark.slow
@pytest.mark.parametrize("words", [["solver.py"], ["-m", "solver"], ["-c", PROGRAM]], ids=len)
def test_each_way_to_name_the_program(script, words):
    job = mpiexec(2, *FLAG, "--report", *words, "-c")
    assert output_of(job).startswith("['__main__', ['-c'], [0.0") and "Allgather" in job.stderr


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("1 / 0", "rank 1 raised ZeroDivisionError"),
        pytest.param("raise SystemExit", "rank 1 exited", marks=pytest.mark.slow),
        pytest.param("MPI.Finalize()", "rank 1 finalized MPI", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_has_left_is_named(ending, message):
    code = f"{HEAD}world.Barrier()\nif rank == 1: {ending}\nelse: world.Barrier()"
    job = mpiexec(3, *FLAG, "--report", "-c", code)
    assert job.returncode and message in job.stderr


LAST_CALLS = """
class Log:
    def __del__(self, world=world):
        world.Barrier()
        print("closed", world.allreduce(1))
"""
ODD_PROGRAMS = {
    "a call in __del__": f"{LAST_CALLS}log = Log(); world.Barrier()",
    "the first call in __del__": f"{LAST_CALLS}log = Log()",
    "an exit handler on one rank": f"""{LAST_CALLS}
import atexit, gc
log = Log()
atexit.register(gc.collect if rank else lambda: print(Log))""",
    "an error that one rank has handled": f"""{LAST_CALLS}
import sys
log = Log()
world.Barrier()
if rank: sys.last_value = KeyError()  # as pytest does after an xfail""",
    "a method that was kept": """
class Log:
    def __del__(self, add=world.allreduce, wait=world.Barrier): print(wait(), add(1))
log = Log()
world.Barrier()""",
    "a call while MPI finalizes": f"""{LAST_CALLS}
MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: Log()), 0)
world.Barrier()
MPI.Finalize()""",
    "a part as the world": """
MPI.COMM_WORLD = part = world.Split(rank % 2)
print(part.allreduce(1), world.allreduce(1))
part.free()
print(bool(part))""",
    "another serializer": """
import json
MPI.pickle.__init__(lambda value, *_: json.dumps(value).encode(), lambda b: json.loads(bytes(b)))
print(world.allgather({"a": (1, 2)}))""",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", ODD_PROGRAMS)
def test_an_unusual_program_prints_the_same(case):
    code = HEAD + ODD_PROGRAMS[case]
    plain, job = mpiexec(3, "-c", code), mpiexec(3, *FLAG, "--report", "-c", code)
    assert sorted(output_of(job).splitlines()) == sorted(output_of(plain).splitlines()) != []
    assert "summed over 3 ranks" in job.stderr and "Error" not in job.stderr


@pytest.mark.slow
def test_a_package_may_import_mpi_before_its_program_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (package := tmp_path / "package").mkdir()
    (package / "__init__.py").write_text(HEAD)
    program = HEAD + "world.Barrier()" + ODD_PROGRAMS["an exit handler on one rank"]
    (package / "__main__.py").write_text(program)
    assert output_of(mpiexec(3, *FLAG, "-m", "package")).count("closed 3") == 3


@pytest.mark.slow
def test_a_rank_that_the_report_holds_says_so():
    code = f"{HEAD}import time; time.sleep(2 * rank)"
    job = mpiexec(2, *FLAG, "--report", "-c", code, RINGCOLL_WARN_AFTER="0.01")
    assert not job.returncode and "rank 0 has ended 0.01 s ago, and --report holds" in job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "world.Barrier()"])
def test_a_rank_that_calls_through_a_bare_handle_is_named(before):
    code = f"{HEAD}{before}\n(MPI.Intracomm(world) if rank == 1 else world).Barrier()"
    job = mpiexec(3, *FLAG, "-c", code, RINGCOLL_WARN_AFTER="2", RINGCOLL_TIMEOUT="3")
    cause = "rank 1 has not arrived, or has made the call from C or on a communicator that is not"
    assert job.returncode and f"<string>:3 is still waiting after 2 s: {cause}" in job.stderr


@pytest.mark.slow
def test_the_plugin_frees_a_rank_that_waits_in_a_carried_call(tmp_path):
    (tests := tmp_path / "test_plain.py").write_text(
        f"{HEAD}def test_a(): assert rank != 1; world.allreduce(1)\n"
        "def test_b(): assert world.allreduce(10) == 30\n"
    )
    job = run([*RINGCOLL, "run", "-n", "3", "--mpi4py", "pytest", "-p", "no:cacheprovider", tests])
    assert job.returncode == 1 and job.stdout.count("1 failed, 1 passed") == 1


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*RINGCOLL, "run", "-n", "2", "--mpi4py", "sh", "job.sh"], "cannot tell which Python"),
        ([*RINGCOLL, "run", "-n", "2", "--report", "solver.py"], "--report needs --mpi4py"),
        ([sys.executable, *FLAG, "--report", "-m"], "no script, module or code"),
    ],
)
def test_a_wrong_command_line(words, message):
    job = run(words)
    assert job.returncode and message in job.stderr and "Traceback" not in job.stderr


def test_importing_it_starts_no_mpi():
    code = "import sys; from ringcoll.mpi4py import wrap; print('mpi4py.MPI' in sys.modules)"
    assert output_of(run([sys.executable, "-c", code])) == "False\n"


@pytest.mark.slow
def test_against_mpi4py_on_five_ranks():
    """test_ranks.py has the other counts."""
    run_on_ranks(5, ROOT / "tests/ranks/mpi4py/test_against_mpi4py.py")
