"""`ringcoll torchrun` as a launcher. tests/front_ends/test_as_gloo.py has the jobs with torch."""

import argparse
import json
import os
import shlex
import signal
import sys

import pytest
from launching import RINGCOLL, needs_pretend_hosts, output_of, run
from live_job import live_job, python

from ringcoll._cli import main
from ringcoll._cli.torchrun import add_arguments

TORCHRUN = (*RINGCOLL, "torchrun")
REPORT = """
import json, os, sys
loaded = sorted({"torch", "ringcoll", "mpi4py.MPI"} & set(sys.modules))
print(json.dumps(dict(os.environ, argv=sys.argv[1:], loaded=loaded, path=sys.path[0])))
"""


def reports(job):
    return sorted(map(json.loads, output_of(job).splitlines()), key=lambda each: each["RANK"])


def test_a_script_gets_its_arguments_and_variables_and_nothing_is_loaded(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    (script := tmp_path / "a script").write_text(REPORT)
    (tmp_path / "sitecustomize.py").write_text(
        "import os; os.environ['HOOK'] = os.getenv('RANK', '')"
    )
    words = ["-m", "--n", "--standalone", "", ":", "a $b 'c\"", "--mpi-args", "-v"]
    flags = "--standalone", "--nproc_per_node=2", "--role", "a b", "--start_method=fork"
    variables = {"PYTHONPATH": str(tmp_path), "MASTER_ADDR": "stale", "MASTER_PORT": "1"}
    job = run([*TORCHRUN, *flags, script, *words, "${local_rank}"], **variables)
    assert job.stderr.splitlines() == [
        "ringcoll: note: these have no effect in ringcoll: --start_method",
        "ringcoll: torch.distributed will use ringcoll in place of Gloo",
    ]
    first, second = reports(job)
    for rank, report in zip("01", (first, second)):
        expected = {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), "2"),
            **{"GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1", "ROLE_NAME": "a b"},
            **{"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1", "HOOK": rank},
            **{"argv": [*words, rank], "loaded": [], "path": str(tmp_path)},
        }
        assert {name: report.get(name) for name in expected} == expected
    assert first["MASTER_PORT"] == second["MASTER_PORT"] != "1"
    assert first["TORCHELASTIC_RUN_ID"] == second["TORCHELASTIC_RUN_ID"]


def test_a_module_with_flags_from_variables(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(REPORT)
    monkeypatch.chdir(tmp_path)
    job = run([*TORCHRUN, "-m", "train", "-r"], PET_NPROC_PER_NODE="2", PET_RDZV_ID="job 7")
    seen = [(each["argv"], each["TORCHELASTIC_RUN_ID"]) for each in reports(job)]
    assert seen == [(["-r"], "job 7")] * 2


@needs_pretend_hosts
def test_ranks_know_their_host_and_the_filter_counts_on_each():
    hosts = "--host", "localhost:2,127.0.0.1:1", "--nnodes=2", "--mpi-args=-launcher fork"
    job = run([*TORCHRUN, *hosts, "--local-ranks-filter=0", "--no-python", *python(REPORT)])
    names = "RANK", "LOCAL_RANK", "GROUP_RANK", "GROUP_WORLD_SIZE"
    assert ["".join(map(each.get, names)) for each in reports(job)] == ["0002", "2012"]


@pytest.mark.parametrize(("allowed", "status"), [(1, 5), (3, 0)])
def test_a_failed_job_starts_again_up_to_the_limit(allowed, status):
    script = 'echo "$TORCHELASTIC_RESTART_COUNT/$TORCHELASTIC_MAX_RESTARTS"\n'
    script += '[ "$TORCHELASTIC_RESTART_COUNT" = 2 ] || exit 5'
    job = run([*TORCHRUN, f"--max-restarts={allowed}", "-t3", "--no-python", "sh", "-c", script])
    attempts = range(min(allowed, 2) + 1)
    assert job.stdout.splitlines() == [f"[1,0]<stdout>:{n}/{allowed}" for n in attempts]
    assert job.returncode == status and f"restart 1 of {allowed}" in job.stderr


def test_a_job_that_was_told_to_stop_does_not_start_again():
    code = "import signal, time; signal.signal(15, lambda *_: exit(3)); print('up'); time.sleep(60)"
    with live_job(*TORCHRUN, "--max-restarts=2", "--no-python", *python(code)) as job:
        job.expect("up\n")
        job.signal_launcher(signal.SIGTERM)
        assert job.finish() == 3
        assert job.output.count(b"up\n") == 1


def test_a_command_that_is_not_there():
    job = run([*TORCHRUN, "--no-python", "no-such-command"])
    assert job.returncode == 127 and "cannot run 'no-such-command'" in job.stderr


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("", ["-n 1 ", "MASTER_ADDR=127.0.0.1 "]),
        ("--nproc-per-node cpu", [f"-n {len(os.sched_getaffinity(0))} "]),
        ("--nnode 1 --node_rank 0 --nproc 3 -r 0", ["-n 3 "]),
        ("--nproc_per=2 --stand --max-r 1 --master_p 7 --ro a", ["-n 2 ", "ROLE_NAME=a "]),
        ("--master_addr a --master_port 7", ["MASTER_ADDR=a ", "MASTER_PORT=7 "]),
        ("--rdzv-endpoint [::1]:7", ["MASTER_ADDR=::1 ", "MASTER_PORT=7 "]),
        ("--rdzv-backend c10d --rdzv-endpoint a:7", ["MASTER_ADDR=127.0.0.1 "]),
        ("--host me@a,b --nnodes 1:4 --nproc-per-node 2", ["me@a:2,b:2 ", "MASTER_ADDR=a "]),
        ("--host localhost,b:3", ["localhost:1,b:3 ", f"MASTER_ADDR={os.uname().nodename} "]),
        ("--run-path --no-python", [f"{sys.executable} -u "]),
    ],
)
def test_what_flags_would_start(flags, parts, capsys):
    assert main(["torchrun", "--dry-run", *flags.split(), "train.py"]) == 0
    output = capsys.readouterr().out
    assert [part for part in parts if part not in output] == []


@pytest.mark.slow
def test_flags_are_abbreviated_as_for_torchrun():
    theirs = pytest.importorskip("torch.distributed.run").get_args_parser()._option_string_actions
    add_arguments(parser := argparse.ArgumentParser())
    ours = parser._option_string_actions
    for start in {flag[:end] for flag in theirs for end in range(3, len(flag) + 1)}:
        meanings = {action for flag, action in theirs.items() if flag.startswith(start)}
        if len(meanings) > 1 and start not in theirs:
            assert start not in ours
        elif not "--help".startswith(start):
            full = ours[theirs.get(start, meanings.pop()).option_strings[0]]
            assert type(ours[start]) is type(full)
            assert ours[start].dest == full.dest or type(full).__name__ == "_NoteIdle"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("", "no script"),
        ("--nnodes 2 x.py", "--host a,b"),
        ("--nnodes 1:4 x.py", "--host a,b"),
        ("--node-rank 1 x.py", "run the command once"),
        ("--nnodes 3 --host a,b x.py", "the list has 2"),
        ("--nnodes 2:1 x.py", "MIN:MAX"),
        ("--nproc-per-node gpu x.py", "a number"),
        ("--nproc-per-node 0 x.py", "from 1"),
        ("--nproc-per-node 3 --host a:2 x.py", "a has slots for 2"),
        ("--max-restarts -1 x.py", "at least 0"),
        ("--master-port 70000 x.py", "65535"),
        ("--rdzv-endpoint a:b x.py", "--rdzv-endpoint a:b"),
        ("--local_ranks_filter a x.py", "such as 0,1"),
        ("-r 3 x.py", "| tee FILE"),
        ("--redir 3 x.py", "`ringcoll exec torchrun ...`"),
        ("--tee 3 --log-dir logs x.py", "| tee FILE"),
        ("--numa-binding node x.py", "--bind-to"),
        ("--virtual-local-rank x.py", "leave it out"),
        ("-m --no-python x", "not both"),
    ],
)
def test_a_refusal_says_what_to_write(words, advice, capsys):
    assert main(["torchrun", "--dry-run", *shlex.split(words)]) == 1
    assert advice in capsys.readouterr().err
