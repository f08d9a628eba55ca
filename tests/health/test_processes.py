"""Forked children, spawned worlds, other launchers, and the end of a program."""

import sys

import pytest
from launching import RINGCOLL, mpiexec, output_of, run

from ringcoll._launch.mpiexec import MPICH, find_mpiexec

FORKING = """
import os, sys
from sys import exit as early_exit
{imports}
import ringcoll as rc

def caught():
    try:
        sys.exit(9)
    except SystemExit:
        pass

rc.barrier()
for ending, status in [
    ("raise SystemExit(3)", 3), ("early_exit(4)", 4), ("raise SystemExit", 0), ("caught()", 0),
    ("raise SystemExit('text')", 1), ("1 / 0", 1), ("sys.exit(5)", 5), ("late", 0),
    ("sys.settrace(None); sys.exit(6)", 6),
]:
    if not (child := os.fork()):
        if ending == "late":
            try:
                sys.exit(9)
            except SystemExit:
                break
        exec(ending)
        break
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == status, ending
else:
    print("total " + str(rc.allreduce(1)), flush=True)
"""


@pytest.mark.parametrize("imports", ["", "from mpi4py import MPI"])
def test_a_forked_child_exits_with_its_own_status(imports):
    code = FORKING.format(imports=imports)
    assert output_of(mpiexec(2, "-c", code, timeout=30)).count("total 2") == 2
    job = run([*RINGCOLL, "run", "-n", "2", sys.executable, "-c", code], timeout=30)
    assert output_of(job).count("total 2") == 2


def test_a_forked_child_leaves_pending_calls_and_shared_arrays_to_its_parent(extension):
    code = """
import ctypes, mmap, os, ringcoll as rc
from mpi4py import MPI
x = rc.empty(10)
first = x.ctypes.data - rc.rank() * mmap.PAGESIZE - mmap.PAGESIZE
is_mapped = (ctypes.c_bool * 2).from_address(first)
rc.barrier()
if rc.rank():
    MPI.COMM_WORLD.Barrier()
future = rc.submit(lambda: rc.allreduce(1))
if not rc.rank():
    if not (child := os.fork()):
        del x
        os._exit(0 if "fork" in str(future.exception(5)) else 1)
    status = os.waitpid(child, 0)[1]
    MPI.COMM_WORLD.Barrier()
    assert status == 0
assert future.result() == 2 and list(is_mapped) == [True, True]
rc.barrier()
"""
    output_of(mpiexec(2, "-m", "mpi4py", "-c", code, timeout=30))


LATE_FIRST_CALL = """
import sys, time, ringcoll as rc
from mpi4py import MPI
parent = MPI.Comm.Get_parent()
for _ in range(0 if parent else int(sys.argv[1])):
    MPI.COMM_WORLD.Spawn(sys.executable, [__file__], 2).Disconnect()
    time.sleep(2)
time.sleep(0.6 * rc.rank())
assert rc.allreduce(1) == 2
if parent:
    parent.Disconnect()
else:
    print("summed", flush=True)
"""


@pytest.mark.slow
def test_spawned_worlds_are_not_taken_for_each_other(tmp_path):
    (script := tmp_path / "spawning.py").write_text(LATE_FIRST_CALL)
    assert output_of(mpiexec(2, "-m", "mpi4py", script, "2", timeout=60)).count("summed") == 2


def test_programs_that_run_in_turn_are_not_taken_for_each_other(tmp_path):
    if (launcher := find_mpiexec()).family == MPICH:
        pytest.skip("MPICH lets a rank start MPI only once")
    (script := tmp_path / "late.py").write_text(LATE_FIRST_CALL)
    thrice = 'for turn in 1 2 3; do "$0" "$1" 0 || exit; done'
    job = run([launcher.path, "-n", "2", "sh", "-c", thrice, sys.executable, script], timeout=60)
    assert output_of(job).count("summed") == 6


@pytest.mark.parametrize("call", ["allreduce(1)", "size()"])
@pytest.mark.parametrize("variable", ["RANK", "LOCAL_RANK"])
def test_a_rank_of_another_launcher_is_no_world_of_one(call, variable):
    command = [sys.executable, "-c", f"import ringcoll as rc; print(rc.{call})"]
    job = run(command, WORLD_SIZE="2", **{variable: "0"})
    assert job.returncode and "`ringcoll torchrun`" in job.stderr
    assert output_of(run(command, WORLD_SIZE="1", **{variable: "0"})) == "1\n"
    assert output_of(mpiexec(1, *command[1:], WORLD_SIZE="2", **{variable: "0"})) == "1\n"


def test_an_error_that_was_never_read_is_shown_at_exit():
    code = """
import numpy as np, ringcoll as rc
kept = rc.submit(rc.allreduce, np.ones(3 + rc.rank()))
read = rc.submit(rc.allreduce, None)
read.exception()
"""
    errors = mpiexec(2, "-c", code).stderr
    assert errors.count("nothing read its future") == errors.count("the ranks disagree") == 2


def test_a_program_with_no_messages_of_its_own_leaves_its_core_idle():
    code = """
import time, ringcoll as rc
rc.barrier()
time.sleep(2 * rc.rank())
before = time.process_time()
rc.barrier()
assert time.process_time() - before < 0.3
"""
    output_of(mpiexec(2, "-m", "mpi4py", "-c", code))
