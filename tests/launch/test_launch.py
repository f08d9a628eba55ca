import json
import math
import re
import sys

import pytest
from launching import RINGCOLL, output_of, run

from ringcoll._launch import start
from ringcoll._launch.mpiexec import OPEN_MPI, find_mpiexec
from ringcoll._runtime.cores import quota_cores, usable_cores


def ringcoll_run(*arguments, **variables):
    return run([*RINGCOLL, "run", *arguments], timeout=60, **variables)


def test_arguments_and_variables_arrive_as_typed(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    script = tmp_path / "a script.py"
    script.write_text(
        "import json, os, sys, ringcoll as rc\n"
        "names = 'A', 'B', 'OMP_NUM_THREADS', 'WORLD_SIZE'\n"
        "print(json.dumps([rc.size(), sys.argv[1:], *map(os.environ.get, names)]))"
    )
    words = [":", "", "-n", "a b", "$(x); 'q\"", "%41", "é", "--mpi-args", "-v"]
    job = ringcoll_run("-n", "5", "-x", "A=1 = $2", "-x", "B", script, *words, B="b")
    threads = str(max(int(usable_cores() / 5), 1))
    lines = list(map(json.loads, output_of(job).splitlines()))
    assert lines == [[5, words, "1 = $2", "b", threads, "5"]] * 5


def test_very_many_arguments():
    words = [f"{n}^" if n % 7 else "" for n in range(10_000)]
    code = "import json, sys; print(json.dumps(sys.argv[1:]))"
    job = ringcoll_run("-n", "1", sys.executable, "-c", code, *words)
    assert json.loads(output_of(job)) == words
    assert len(start.command("rank", words)) < 500  # or Intel MPI's mpiexec crashes


def test_a_launcher_with_many_open_files():
    code = """
import os, resource, sys
from ringcoll._cli import main
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
files = [open(os.devnull) for _ in range(1100)]
sys.exit(main(["torchrun", "--max-restarts=1", "--no-python", "sh", "-c", "echo up; exit 3"]))
"""
    job = run([sys.executable, "-c", code])
    assert (job.returncode, job.stdout) == (3, "up\nup\n"), job.stderr


def test_lines_stay_whole_and_are_tagged():
    code = """
import os
rank = os.environ["RANK"].encode()
for line in range(200):
    for _ in range(3):
        os.write(1, rank * (line * 20))
    os.write(1, b"\\n")
os.write(2, b"no newline, " + os.environ["OMP_NUM_THREADS"].encode())
"""
    job = ringcoll_run("-n", "3", "--tag-output", sys.executable, "-c", code, OMP_NUM_THREADS="7")
    lines = output_of(job).splitlines()
    assert len(lines) == 600
    for rank in "012":
        tag = f"[1,{rank}]<stdout>:"
        assert [x for x in lines if x.startswith(tag)] == [tag + rank * 60 * n for n in range(200)]
        assert f"[1,{rank}]<stderr>:no newline, 7\n" in job.stderr


@pytest.mark.parametrize("started", ["", "from mpi4py import MPI"])
def test_one_failure_stops_the_rest(started):
    code = f"import os, time\n{started}\nexit(5) if os.environ['RANK'] == '1' else time.sleep(99)"
    assert ringcoll_run("-n", "3", sys.executable, "-c", code).returncode == 5


def test_any_command_runs():
    assert output_of(ringcoll_run("-n", "2", "--", "echo", "hello")) == "hello\nhello\n"
    job = ringcoll_run("-n", "2", "no-such-command")
    assert job.returncode == 127 and "cannot run 'no-such-command'" in job.stderr


def test_dry_run(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2\nb:1\n")
    options = ("--hostfile", tmp_path / "hosts", "--mpi-args", "-verbose", "-x", "K=v w")
    output = output_of(ringcoll_run(*options, "--dry-run", "train.py", "--lr=1"))
    assert re.fullmatch(r"K='v w' \S+ -verbose .*-n 3 .*a:2,b:1 .* train.py --lr=1\n", output)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("x.py", "how many ranks"),
        ("-n 0 x.py", "at least 1"),
        ("-n 2", "no script or command"),
        ("-n 3 --host a:2 x.py", "2 slots"),
        ("-n 2 -x NOT_SET_ANYWHERE x.py", "not set"),
        ("--hostfile /no/such/file x.py", "/no/such/file"),
    ],
)
def test_bad_usage(arguments, cause):
    job = ringcoll_run(*arguments.split())
    assert job.returncode == 1 and cause in job.stderr and "Traceback" not in job.stderr


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
        ("1:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 0.5),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert quota_cores(tmp_path) == cores


def test_doctor():
    output = output_of(run([*RINGCOLL, "doctor"]))
    for topic in ("MPI library", "launcher", "thread level", "kernels", "cores", "link"):
        assert f"{topic}:" in output
    assert "2 ranks, correct" in output


def test_a_launcher_from_another_mpi():
    job = run([sys.executable, "-c", "import ringcoll; ringcoll.rank()"], OMPI_COMM_WORLD_SIZE="4")
    assert job.returncode != 0
    assert re.search("RingError: .*started 4 ranks.*does not match.*ringcoll run", job.stderr)


@pytest.mark.parametrize(
    "arguments", [("-c", "import ringcoll; ringcoll.barrier()"), ("-m", "ringcoll", "doctor")]
)
def test_no_mpi_library(arguments):
    job = run([sys.executable, *arguments], MPI4PY_LIBMPI="/no/such/libmpi.so")
    assert job.returncode != 0 and "pip install mpich" in job.stderr
    assert "(cannot load MPI library)" in job.stderr


def test_doctor_shows_the_import_error_and_the_step_for_debians_mpich(tmp_path):
    (tmp_path / "mpiexec.mpich").touch(0o700)
    other = "mpich" if find_mpiexec().family == OPEN_MPI else "openmpi"
    job = run([*RINGCOLL, "doctor"], PATH=str(tmp_path), MPI4PY_MPIABI=other)
    assert job.returncode == 1 and re.search(r"\(libmpi.so.* --no-binary mpi4py", job.stderr)
