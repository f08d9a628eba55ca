import json
import re
import sys

import pytest
from launching import mpiexec, output_of, run

BENCH = ("-m", "ringcoll", "bench", "--samples", "1")


def test_table_json_and_plot(tmp_path):
    files = ("--json", tmp_path / "rows.json", "--plot", tmp_path / "rows.png")
    output = output_of(mpiexec(2, *BENCH, "--max-bytes", "64KiB", "--factor", "64", *files))
    assert output.count("busbw") == 5
    document = json.loads((tmp_path / "rows.json").read_text())
    assert (document["format_version"], document["ranks"]) == (1, 2)
    assert [row["bytes"] for row in document["rows"]] == [16, 1024, 65536] * 5
    for row in document["rows"]:
        assert row["wrong"] == row["mpi_wrong"] == 0
        assert row["algbw_gbs"] == pytest.approx(row["bytes"] / row["time_us"] / 1000)
        factor = 1 if row["collective"] in ("allreduce", "broadcast") else 0.5
        assert row["busbw_gbs"] == pytest.approx(row["algbw_gbs"] * factor)
    assert (tmp_path / "rows.png").read_bytes().startswith(b"\x89PNG")


def test_rooted_collectives_and_scan_on_three_ranks(tmp_path):
    names = ["reduce", "gather", "scatter", "scan"]
    options = ("--max-bytes", "32K", "--factor", "2048", "--json", tmp_path / "rows.json")
    output_of(mpiexec(3, *BENCH, *options, "--collectives", *names))
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["collective"] for row in rows[::2]] == names
    for row in rows:
        assert row["wrong"] == row["mpi_wrong"] == 0
        assert row["mpi_call"] in ("plain", "persistent")


def test_everyday_calls_on_ranks_that_it_starts(tmp_path):
    options = ("--everyday", "--json", tmp_path / "rows.json")
    output = output_of(run([sys.executable, *BENCH, *options]))
    document = json.loads((tmp_path / "rows.json").read_text())
    assert [row["wrong"] for row in document["everyday"] + document["groups"]] == [0] * 11
    printed = re.findall(r"([\d.]+) +([\d.]+) +([\d.]+)x", output)
    assert len(printed) == 11
    for ours, theirs, ratio in printed:
        assert ratio == f"{float(theirs) / float(ours):.2f}"


def test_half_precision_has_no_mpi_column():
    options = ("--dtype", "bfloat16", "--max-bytes", "16", "--collectives", "allreduce")
    assert output_of(mpiexec(2, *BENCH, *options)).split()[-5:-1] == ["0", "-", "-", "-"]


def test_an_unwritable_file_is_refused_before_measuring(tmp_path):
    job = mpiexec(2, *BENCH, "--json", tmp_path / "missing/rows.json")
    assert job.returncode != 0
    assert "cannot write" in job.stderr and "busbw" not in job.stdout
