"""All that the ranks write arrives, in whole lines, and what has no newline yet still shows."""

import os
import random
import re
import subprocess
import time
from signal import SIGKILL, SIGPIPE

import pytest
from live_job import HOROVODRUN, POPRUN, RUN, RUN_ELSEWHERE, live_job, python, side_by_side

EITHER_ROUTE = pytest.mark.parametrize("run", [RUN, RUN_ELSEWHERE], ids=["here", "elsewhere"])


@EITHER_ROUTE
def test_no_line_is_lost(run):
    code = """
import os, sys
rank = os.environ["RANK"]
for stream in (sys.stdout, sys.stderr):
    for n in range(20_000):
        print(f"{rank} {n}", file=stream)
    print(rank * 300_000, file=stream)
"""
    with live_job(*run, "-n", "4", "--tag-output", *python(code)) as job:
        assert job.finish() == 0
    lines = job.output.decode().splitlines()
    assert len(lines) == 8 * 20_001
    for rank in "0123":
        expected = [*(f"{rank} {n}" for n in range(20_000)), rank * 300_000]
        for tag in (f"[1,{rank}]<stdout>:", f"[1,{rank}]<stderr>:"):
            assert [x.removeprefix(tag) for x in lines if x.startswith(tag)] == expected


def test_one_ranks_bytes_pass_unchanged_from_stdin_to_stdout(tmp_path):
    data = random.Random(0).randbytes(30_000) + b"\x1eringcoll 0 exit MQ==\n\r\n\r\xff"
    (path := tmp_path / "input").write_bytes(data)
    command = ("sh", "-c", 'test "$RANK" = 1 || head -c $0', str(len(data)))
    with path.open() as file, live_job(*RUN, "-n", "2", *command, stdin=file) as job:
        assert job.finish() == 0
    assert job.output == data


def assert_last_words_arrive(ending, status, pause=0, lines=5_000):
    code = f"""
import os
from mpi4py import MPI
world = MPI.COMM_WORLD
for stream in (1, 2):
    with open(stream, "w", closefd=False) as file:
        file.write(f"{{world.rank}} {{'x' * 30}}\\n" * {lines} + "last words")
world.Barrier()
if world.rank == 1:
    {ending}
world.Barrier()
"""
    with live_job(*RUN, "-n", "2", "--tag-output", *python(code)) as job:
        time.sleep(pause)
        assert job.finish() == status
    for rank in (0, 1):
        assert job.output.count(f"{rank} {'x' * 30}\n".encode()) == 2 * lines
    assert job.output.count(b"last words") == 4


def test_output_just_before_a_failure():
    side_by_side(
        assert_last_words_arrive,
        ("world.Abort(3)", 3),
        ("os.kill(os.getpid(), 9)", 128 + SIGKILL),
        ("raise KeyError", 1),
    )


@pytest.mark.slow
def test_a_slow_reader_of_a_job_that_fails():
    side_by_side(
        assert_last_words_arrive,
        ("world.Abort(3)", 3, 10),
        ("os._exit(4)", 4, 10, 100_000),
    )


@pytest.mark.slow
def test_a_rank_that_ends_long_before_its_output_is_read(tmp_path):
    code = """
import os, select, sys
os.set_blocking(1, False)
written = 0
while select.select([], [1], [], 1)[1]:
    written += os.write(1, b"x" * 999 + b"\\n")
with open(sys.argv[1], "w") as file:
    print(written, file=file)
"""
    with live_job(*RUN, "-n", "1", *python(code, tmp_path / "written")) as job:
        job.wait_until((tmp_path / "written").exists)
        time.sleep(5)
        assert job.finish() == 0
    assert len(job.output) == int((tmp_path / "written").read_text())


@pytest.mark.slow
@EITHER_ROUTE
def test_a_closed_reader_ends_the_job(run):
    with live_job(*run, "-n", "2", "yes", stderr=subprocess.DEVNULL) as job:
        job.expect("y\n")
        job.process.stdout.close()
        assert job.finish() == 128 + SIGPIPE


@pytest.mark.slow
def test_a_full_disk_is_an_error():
    with live_job("sh", "-c", '"$@" >/dev/full', "sh", *RUN, "-n", "1", "echo") as job:
        assert job.finish() == 1
    assert b"No space left" in job.output


@pytest.mark.slow
def test_a_stdout_that_does_not_block():
    def unblock():
        os.set_blocking(1, False)

    with live_job(*RUN, "-n", "1", "seq", "100000", preexec_fn=unblock) as job:
        job.expect("1\n")
        time.sleep(1)
        assert job.finish() == 0
    assert job.output.count(b"\n") == 100_000


@pytest.mark.slow
def test_processes_that_a_rank_leaves_running():
    code = "import subprocess; subprocess.Popen(['sh', '-c', 'sleep 1; echo late; sleep 999'])"
    with live_job(*RUN, "-n", "1", *python(code)) as job:
        job.wait_until(lambda: job.process.poll() is not None)
        job.expect("late")
        assert job.process.returncode == 0


def assert_converses(command, tag):
    code = """
import os, sys
if os.environ["RANK"] == "0":
    name = input("name? ")
    print("\\r 50%", end="", file=sys.stderr)
    input()
    print("\\r100%", file=sys.stderr)
    breakpoint()
    print("done")
"""
    with live_job(*command, *python(code)) as job:
        job.expect(f"{tag}name? ")
        job.type("ada\n")
        job.expect(" 50%")
        job.type("\n")
        job.expect(f"{tag}(Pdb) ")
        job.type("p name * 2\n")
        job.expect("(Pdb) ", 2)
        job.type("continue\n")
        assert job.finish() == 0
    assert re.search(rb"'adaada'\n.*\(Pdb\) done\n", job.output)


def test_prompts_and_progress_bars_show():
    side_by_side(
        assert_converses,
        ((*RUN, "-n", "2"), ""),
        ((*RUN_ELSEWHERE, "-n", "2"), ""),
        ((HOROVODRUN, "-np", "2"), "[1,0]<stdout>:"),
        ((POPRUN, "--num-instances", "2"), "[1,0]<stdout>:"),
    )
