"""Signals to the launcher reach each rank once, and the ranks decide what follows."""

import re
import time
from signal import (
    SIGALRM,
    SIGCONT,
    SIGHUP,
    SIGINT,
    SIGKILL,
    SIGQUIT,
    SIGSTOP,
    SIGTERM,
    SIGUSR1,
    SIGUSR2,
)

import pytest
from launching import ROOT
from live_job import (
    HOROVODRUN,
    POPRUN,
    RUN,
    RUN_ELSEWHERE,
    LiveJob,
    live_job,
    python,
    side_by_side,
)

SIGNALLED = ROOT / "tests/programs/signalled.py"
TWO_RANKS, TWO_ELSEWHERE = (*RUN, "-n", "2"), (*RUN_ELSEWHERE, "-n", "2")
ASLEEP = "import time; print('ready'); time.sleep(999)"


def assert_all_save(command, send, first=(), status=0, seconds=1):
    with live_job(*command, SIGNALLED, str(status), str(seconds)) as job:
        job.expect("ready", 2)
        for number in first:
            send(job, number)
        for number in first:
            job.expect(f"got {number.name}", 2)
        send(job, SIGTERM)
        assert job.finish() == status, job.output
    names = " ".join(sorted(number.name for number in (*first, SIGTERM)))
    for rank in (0, 1):
        assert f"rank {rank} saved after {names}\n" in job.output.decode()


def as_timeout_does(job, number):
    job.signal_launcher(number)
    job.signal_group(number)


def test_each_signal_arrives_once_however_it_is_sent():
    others = SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2
    side_by_side(
        assert_all_save,
        (TWO_RANKS, LiveJob.signal_launcher, (*others, SIGALRM)),
        ((HOROVODRUN, "-np", "2"), LiveJob.signal_group, others),
        ((POPRUN, "--num-instances", "2"), LiveJob.signal_every_process, others),
        (TWO_ELSEWHERE, LiveJob.signal_launcher, (SIGUSR2,)),
        # A rank that exits with a status of its own does not cut short another's save.
        (TWO_RANKS, as_timeout_does, (), 7),
    )


@pytest.mark.slow
def test_a_long_save():
    side_by_side(
        assert_all_save,
        (TWO_RANKS, LiveJob.signal_launcher, (), 0, 6),
        (TWO_RANKS, LiveJob.signal_every_process, (), 143, 6),
        (TWO_ELSEWHERE, LiveJob.signal_group, (SIGINT, SIGHUP), 0, 6),
    )


def assert_keeps_its_status(peers_call, grace):
    code = f"""
import signal, sys, time, ringcoll as rc
from mpi4py import MPI
got = []
signal.signal(signal.SIGUSR1, lambda *_: got.append(1))
rc.barrier()
print("ready")
while not got:
    time.sleep(0.02)
sys.exit(5) if rc.rank() else {peers_call}
"""
    with live_job(*TWO_RANKS, *python(code), variables={"RINGCOLL_GRACE": grace}) as job:
        job.expect("ready", 2)
        job.signal_launcher(SIGUSR1)
        assert job.finish() == 5, job.output
    assert b"rank 1 failed first: it exited with status 5" in job.output


@pytest.mark.slow
def test_an_exit_after_a_signal_ends_the_job_with_its_status():
    side_by_side(
        assert_keeps_its_status, ("rc.barrier()", "0"), ("MPI.COMM_WORLD.recv(source=1)", "1")
    )


def assert_the_others_save(command, failure, status):
    """Rank 0 saves slowly, rank 1 fails, rank 2 saves at once, and rank 3 has no handler."""
    code = f"""
import os, signal, sys, time
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
def save(*_):
    time.sleep(0 if rank else 1.5)
    print(rank, "saved")
    sys.exit(rank)
if rank != 3:
    signal.signal(signal.SIGTERM, save)
MPI.COMM_WORLD.Barrier()
{failure} if rank == 1 else time.sleep(999)
"""
    with live_job(*command, "-n", "4", *python(code), variables={"RINGCOLL_GRACE": "0"}) as job:
        assert job.finish() == status, job.output
    assert sorted(re.findall(rb"(\d) saved", job.output)) == [b"0", b"2"], job.output
    assert b"rank 1 failed first" in job.output


def test_the_others_get_sigterm_and_time_to_save_when_a_rank_fails():
    side_by_side(
        assert_the_others_save,
        (RUN, "1 / 0", 1),
        (RUN, "os.kill(os.getpid(), 9)", 128 + SIGKILL),
        (RUN_ELSEWHERE, "sys.exit(5)", 5),
    )


def test_the_launcher_says_whom_it_waits_for():
    code = """
import os, signal, sys
from mpi4py import MPI
signal.signal(signal.SIGTERM, lambda *_: None)
MPI.COMM_WORLD.Barrier()
sys.exit(3) if MPI.COMM_WORLD.rank else MPI.COMM_WORLD.recv(source=1)
"""
    with live_job(*TWO_RANKS, *python(code), variables={"RINGCOLL_GRACE": "4"}) as job:
        assert job.finish() == 3, job.output
    assert job.output.count(b"waiting up to 4 s for rank 0 to save") == 1, job.output


@pytest.mark.slow
def test_a_signal_long_ago_does_not_use_up_the_time_to_save():
    code = """
import os, signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(2), print("saved"), sys.exit()))
os.killpg(0, signal.SIGUSR1)
time.sleep(6 if os.environ["RANK"] == "1" else 999)
sys.exit(3)
"""
    with live_job(*TWO_RANKS, *python(code), variables={"RINGCOLL_GRACE": "3"}) as job:
        assert job.finish() == 3, job.output
    assert b"saved" in job.output


def assert_ends_the_job(command, number, code):
    with live_job(*command, *python(code), variables={"RINGCOLL_GRACE": "0.1"}) as job:
        job.expect("ready", 2)
        job.signal_launcher(number)
        assert job.finish() == (-SIGKILL if number == SIGKILL else 128 + number), job.output


def test_ranks_without_a_handler_end():
    side_by_side(
        assert_ends_the_job,
        (TWO_RANKS, SIGTERM, f"from mpi4py import MPI; {ASLEEP}"),
        (TWO_RANKS, SIGUSR2, ASLEEP),
        (TWO_RANKS, SIGKILL, ASLEEP),
    )


@pytest.mark.slow
@pytest.mark.parametrize("command", [TWO_RANKS, TWO_ELSEWHERE], ids=["here", "elsewhere"])
@pytest.mark.parametrize("number", [SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGKILL])
def test_one_rank_without_a_handler_ends_the_job(command, number):
    code = f"""
import os, signal
if os.environ["RANK"] == "0":
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
{ASLEEP}
"""
    assert_ends_the_job(command, number, code)


def test_a_second_signal_is_passed_on_but_a_second_ctrl_c_kills():
    with live_job(*TWO_RANKS, SIGNALLED, "0", "0") as job:
        job.expect("ready", 2)
        job.signal_every_process(SIGUSR1)
        job.signal_group(SIGINT)
        job.expect("got SIGINT", 2)
        job.signal_launcher(SIGUSR1)
        job.expect("got SIGUSR1", 4)
        job.signal_group(SIGINT)
        assert job.finish() == 128 + SIGINT
    assert job.output.count(b"press Ctrl-C again") == 1


@pytest.mark.slow
def test_nohup_holds():
    with live_job("nohup", *TWO_RANKS, SIGNALLED, "0", "0") as job:
        job.expect("ready", 2)
        job.signal_group(SIGHUP)
        job.signal_launcher(SIGTERM)
        assert job.finish() == 0
    assert job.output.count(b"saved after SIGTERM\n") == 2


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["stuck", "gone"])
def test_ranks_save_whatever_becomes_of_the_reader(reader, tmp_path):
    code = """
import os, signal, subprocess, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready")
flood = subprocess.Popen(["seq", "5000000"])
signal.sigwait([signal.SIGTERM])
open(sys.argv[1] + "/got", "w").close()
time.sleep(5)
flood.kill()
open(sys.argv[1] + "/saved", "w").close()
"""
    with live_job(*RUN, "-n", "1", *python(code, tmp_path)) as job:
        job.expect("ready")
        time.sleep(1)
        job.signal_launcher(SIGTERM)
        job.wait_until((tmp_path / "got").exists)
        if reader == "gone":
            job.process.stdout.close()
        job.wait_until((tmp_path / "saved").exists)
        assert job.finish() == 0


@pytest.mark.slow
def test_time_spent_suspended_does_not_count():
    code = """
import os, time
print("ready")
if os.environ["RANK"] == "0":
    time.sleep(0.5)
    print("last")
    input()
"""
    with live_job(*TWO_RANKS, *python(code), variables={"RINGCOLL_WARN_AFTER": "5"}) as job:
        job.expect("ready", 2)
        job.expect("last")
        job.signal_every_process(SIGSTOP)
        time.sleep(6)
        job.signal_every_process(SIGCONT)
        job.type("\n")
        assert job.finish() == 0
    assert b"others have not" not in job.output
