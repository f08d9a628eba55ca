"""The same scripts under torchrun with Gloo, and under `ringcoll torchrun` and `exec`."""

import argparse
import importlib.util
import json
import os
import re
import socket
import sys

import pytest
from launching import RINGCOLL, ROOT, output_of, run

from ringcoll._cli import torchrun

pytestmark = pytest.mark.slow


def needs(*libraries):
    missing = [name for name in libraries if not importlib.util.find_spec(name)]
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")


@pytest.fixture(autouse=True, scope="module")
def _torch():
    needs("torch")


LAUNCHERS = (sys.executable, "-m", "torch.distributed.run"), (*RINGCOLL, "torchrun")
EXEC = *RINGCOLL, "exec", *LAUNCHERS[0]


def start(launcher, ranks, *words):
    flags = "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    return run(
        [*launcher, *flags, *words], timeout=300, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1"
    )


def reports(launcher, ranks, program, folder):
    job = start(launcher, ranks, "--role=trainer", ROOT / "tests/programs" / program, folder)
    output_of(job)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)], job.stderr


@pytest.fixture(scope="module")
def on_gloo(tmp_path_factory):
    return reports(LAUNCHERS[0], 3, "gloo_script.py", tmp_path_factory.mktemp("plain"))[0]


@pytest.fixture(scope="module", params=[LAUNCHERS[1], EXEC], ids=["torchrun", "exec"])
def plain(on_gloo, request, tmp_path_factory):
    """Each rank's reports on Gloo and on ringcoll, and ringcoll's stderr."""
    ours, said = reports(request.param, 3, "gloo_script.py", tmp_path_factory.mktemp("plain"))
    return list(zip(on_gloo, ours)), said


def test_every_variable_of_torchruns_is_set(plain):
    varying = {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
    for theirs, ours in plain[0]:
        theirs, ours = theirs["variables"], ours["variables"]
        # The launchers' own imports set the others.
        names = {name for name in theirs.keys() - os.environ.keys() if not name.startswith("KMP_")}
        assert varying < names <= ours.keys()
        assert {n: ours[n] for n in names - varying} == {n: theirs[n] for n in names - varying}


def test_stores_and_groups_give_the_same_values_and_names(plain):
    for theirs, ours in plain[0]:
        assert ours["values"] == theirs["values"]
    assert ours["values"]["ends"][:2] == [4, "gloo"]
    assert ours["values"]["store"] == ["0", "1", "2"]


def test_ringcoll_carries_all_groups(plain):
    pairs, said = plain
    for theirs, ours in pairs:
        assert set(theirs["carriers"].values()) <= {"gloo", "undefined"}
        assert ours["carriers"] == dict.fromkeys(theirs["carriers"], "ringcoll")
        assert (theirs["helper's carrier"], ours["helper's carrier"]) == ("gloo", "ringcoll")
    assert "stays on Gloo" not in said
    assert "only supported for either nccl or gloo" not in said


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_torchs_own_training(plain, wrapper):
    for theirs, ours in plain[0]:
        losses = ours["losses"][wrapper]
        assert losses == pytest.approx(theirs["losses"][wrapper], rel=1e-5)
        assert losses[-1] < losses[0]


def test_a_disagreement_names_the_ranks_and_shapes(plain):
    for _, ours in plain[0]:
        for part in ("MismatchError", "rank 1", "ranks 0, 2", "(2, 3)", "(4,)"):
            assert part in ours["mismatch"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    needs("accelerate", "lightning", "transformers")
    folders = (tmp_path_factory.mktemp("trained") for _ in LAUNCHERS)
    return [reports(each, 2, "trainers.py", folder)[0] for each, folder in zip(LAUNCHERS, folders)]


@pytest.mark.parametrize(
    ("framework", "count"),
    [("with_lightning", 12), ("with_accelerate", 12), ("with_transformers", 7)],
)
def test_a_frameworks_training(trained, framework, count):
    for theirs, ours in zip(*trained):
        theirs, ours = theirs[framework], ours[framework]
        assert (theirs["carrier"], ours["carrier"]) == ("gloo", "ringcoll")
        assert ours["losses"] == pytest.approx(theirs["losses"], rel=1e-5)
        assert len(set(ours["losses"])) == count


def test_the_example():
    example = ROOT / "scripts/examples/ddp_digits.py", "--steps=40", "--width=64"
    theirs, ours = (output_of(start(launcher, 2, *example)) for launcher in LAUNCHERS)
    losses = re.findall(r"loss (\S+)", ours)
    assert losses == re.findall(r"loss (\S+)", theirs)
    assert len(losses) == 3 and float(losses[-1]) < float(losses[0])
    assert "median step on gloo" in theirs and "median step on ringcoll" in ours


def test_another_jobs_port_is_not_taken_for_the_store():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flag = f"--master-port={taken.getsockname()[1]}"
        job = run([*LAUNCHERS[1], flag, "--no-python", sys.executable, "-c", "import torch"])
    assert job.returncode == 1 and "address already in use" in job.stderr.lower()


def test_a_setting_that_cannot_be_met_is_an_error_and_no_reason_for_gloo():
    code = "import torch.distributed as dist; dist.init_process_group('gloo')"
    variables = {"RINGCOLL_LINK": "shm", "PYTHONPATH": str(ROOT / "tests/without_extension")}
    job = run([*LAUNCHERS[1], "--no-python", sys.executable, "-c", code], **variables)
    assert job.returncode == 1 and "RingError: link (RINGCOLL_LINK) is shm" in job.stderr


def test_every_flag_of_torchruns_is_known():
    from torch.distributed.run import get_args_parser

    def flags(parser):
        return {(flag, each.nargs == 0) for each in parser._actions for flag in each.option_strings}

    torchrun.add_arguments(ours := argparse.ArgumentParser())
    assert flags(get_args_parser()) - flags(ours) == set()
