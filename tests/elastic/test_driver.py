"""When an elastic job starts again, on which hosts, and from which commit."""

import re
import shlex
import signal
import sys

import pytest
from launching import ROOT, needs_pretend_hosts, output_of, run

from ringcoll.horovod._elastic.discovery import Discovery

HOROVODRUN = (sys.executable, "-c", "from ringcoll.horovod._horovodrun import main; exit(main())")
COUNTER = (sys.executable, ROOT / "tests/programs/elastic_counter.py")
TWO = ("-np", "2", "--min-np", "2")
slow = pytest.mark.slow


@pytest.fixture
def count(tmp_path):
    return lambda flags, *faults: run([*HOROVODRUN, *flags, *COUNTER, tmp_path, *faults])


@pytest.fixture
def discovery(tmp_path):
    """Flags for a script that prints the file `hosts`. It has no #! line, and an awkward name."""
    script = tmp_path / "find $hosts; now"
    script.write_text('cat "$(dirname "$0")/hosts"\n')
    script.chmod(0o700)
    return "--host-discovery-script", script


def starts(job):
    return re.findall(r"from (\d on \d)", job.stdout)


def test_a_kill_during_a_commit_gives_the_one_before(count):
    job = count([*TWO, "--verbose"], "1:3:die_in_commit()", "0:5:die_in_commit()")
    assert (job.returncode, starts(job)) == (0, ["0 on 2", "2 on 2", "4 on 2"]), job.stderr
    assert "reset 2: a rank was lost; starting again on localhost:2 from the last" in job.stderr
    assert not re.search("[0-9a-f]{64}", job.stderr)


@slow
def test_ranks_are_lost_in_every_way(count):
    group = "os.killpg(0, 9)"
    faults = "1:-1:die()", f"0:0:{group}", f"1:2:{group}", "0:3:die(15)", "1:4:die(11)"
    job = count(TWO, *faults)
    assert (job.returncode, starts(job)) == (0, [f"{n} on 2" for n in range(4)]), job.stderr


@pytest.mark.parametrize(
    ("fault", "status", "said"),
    [
        ("1:3:1 / 0", 1, "ZeroDivisionError"),
        pytest.param("1:-1:1 / 0", 1, "ZeroDivisionError", marks=slow),
        pytest.param("1:0:1 / 0", 1, "ZeroDivisionError", marks=slow),
        pytest.param("1:3:rc.allreduce([1, 2])", 1, "the ranks disagree", marks=slow),
        pytest.param("1:3:sys.exit()", 1, "rank 1 exited", marks=slow),
        pytest.param("0:3:sys.exit(7)", 7, "", marks=slow),
        pytest.param("0:3:os._exit(7)", 7, "", marks=slow),
    ],
)
def test_the_scripts_own_failure_ends_the_job(count, fault, status, said):
    job = count(TWO, fault)
    assert job.returncode == status and said in job.stderr and "reset" not in job.stderr, job.stderr


@slow
def test_a_rank_that_hangs_is_lost(count):
    job = count(TWO, "1:3:time.sleep(100)", "0:3:rc.Ring(timeout=1)")
    assert (job.returncode, starts(job)) == (0, ["0 on 2", "2 on 2"]), job.stderr


@slow
def test_restarts_have_an_end(count):
    job = count([*TWO, "--reset-limit", "1"], "1:2:die()", "1:4:die()")
    assert (job.returncode, starts(job)) == (137, ["0 on 2", "1 on 2"])
    assert "reset limit of 1" in job.stderr
    job = run([*HOROVODRUN, "--min-np", "1", "sh", "-c", "echo up; kill -9 $$"])
    assert (job.returncode, job.stdout.count(":up")) == (137, 10)
    assert "10 starts in a row failed" in job.stderr


@slow
def test_a_signal_to_the_launcher_ends_the_job():
    launcher = ("sh", "-c", 'LAUNCHER=$$ exec "$@"', "sh", *HOROVODRUN)
    job = run([*launcher, "--min-np", "1", "sh", "-c", "kill $LAUNCHER; exec sleep 60"])
    assert job.returncode == 128 + signal.SIGTERM and "reset" not in job.stderr


@slow
def test_no_other_job_picks_up_a_commit(count, tmp_path):
    inner = [*HOROVODRUN, "-np", "1", "printenv"]
    nested = f"import subprocess; subprocess.run({inner}, env={{k: v for k, v in os.environ.items() if k.startswith(('RINGCOLL', 'PATH', 'OMPI_ALLOW'))}})"  # noqa: E501
    job = count(TWO, f"0:-1:{nested}", "0:4:1 / 0")
    assert "WORLD_SIZE=1" in job.stdout and "ELASTIC" not in job.stdout
    assert starts(count(TWO)) == ["0 on 2"]


@slow
def test_the_job_follows_the_discovery_script(count, discovery, tmp_path):
    (tmp_path / "hosts").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\nlocalhost:9\r\nlocalhost:9\r\n")
    flags = [*TWO, "--max-np", "3", "--slots-per-host", "2", "--elastic-timeout", "0.2", *discovery]
    job = count(flags, "0:1:offer('localhost')", "0:3:offer('localhost:3')", "0:5:offer('')")
    assert (job.returncode, starts(job)) == (1, ["0 on 3", "1 on 2", "3 on 3"]), job.stderr
    assert "giving up after 0.2 s: the job needs 2 slots, and its hosts have 0" in job.stderr


@slow
@needs_pretend_hosts
def test_a_commit_outlives_the_hosts_that_made_it(count, discovery, tmp_path):
    # Stands in for ssh, which is called as: ssh -x HOST COMMAND...
    (ssh := tmp_path / "ssh").write_text(
        '#!/bin/sh\n[ -e "$(dirname "$0")/$2" ] && echo no route >&2 && exit 255\n'
        'shift 2\nexec sh -c "$*"\n'
    )
    ssh.chmod(0o700)
    (tmp_path / "hosts").write_text("127.0.0.2\n127.0.0.3\n")
    mpi = "--mpi-args", f"-launcher ssh -launcher-exec {ssh} -localhost 127.0.0.1"
    lose = "0:2:(folder / '127.0.0.2').touch(); os.killpg(0, 9)"
    job = count(["-np", "2", "--min-np", "1", *mpi, *discovery], lose, "0:4:offer('127.0.0.4:2')")
    assert (job.returncode, starts(job)) == (0, ["0 on 2", "1 on 1", "4 on 2"]), job.stderr
    assert job.stderr.count("leaving out 127.0.0.2, where mpiexec cannot start") == 1


@slow
def test_horovod_run_is_elastic_too(tmp_path):
    code = """
import os, sys, horovod, ringcoll as rc
def work(mark):
    if rc.rank() == 1 and not os.path.exists(mark):
        os.mkdir(mark)
        os.kill(os.getpid(), 9)
    return rc.rank()
print(horovod.run(work, (sys.argv[1],), num_proc=2, min_num_proc=2))
"""
    pytest.importorskip("horovod")
    job = run([sys.executable, "-c", code, tmp_path / "mark"])
    assert output_of(job).endswith("[0, 1]\n") and "reset 1" in job.stderr


@pytest.mark.parametrize(
    ("lines", "slots", "hosts"),
    [
        ("a a b", None, {"a": 2, "b": 1}),
        ("a a b:1 b:1", 3, {"a": 3, "b": 1}),
        ("a:2 b:0", 3, {"a": 2}),
    ],
)
def test_how_discovered_slots_count(lines, slots, hosts):
    discovery = Discovery(rf"printf '%s\n' {lines}", slots, print)
    while not discovery.fresh:
        discovery.poll()
    assert discovery.hosts == hosts


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("-np 2 --min-np 3", "--min-np 3 is more than -np 2"),
        ("-np 2 --max-np 1", "--max-np 1 is less than"),
        ("-np 2 --min-np 0", "--min-np must be at least 1"),
        ("-np 2 --reset-limit -1", "--reset-limit must be at least 0"),
        ("--max-np 2", "needs -np or --min-np"),
        ("--min-np 3 -H localhost:2", "the hosts have 2 slots"),
        ("-np 1 -H localhost --host-discovery-script true", "not both"),
        ("-np 1 --host-discovery-script false", "'false' failed: it ended with status 1"),
        ("-np 1 --slots 0", "--slots-per-host must be at least 1"),
        (f"-np 1 --host-discovery-script '{sys.executable} -c 1/0'", "ZeroDivisionError"),
        ("-np 1 --host-discovery-script ./absent", "No such file"),
        ("-np 1 --host-discovery-script pwd", "its output, line 1: expected `host`"),
    ],
)
def test_bad_flags_are_named(flags, said, capsys):
    from ringcoll.horovod._horovodrun import main

    assert main([*shlex.split(flags), "true"]) == 1
    assert said in capsys.readouterr().err
