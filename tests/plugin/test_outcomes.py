"""The sample suite gives each test the outcome that its name starts with."""

import re
import shutil
import sys
from xml.etree import ElementTree

import pytest
from launching import ROOT, run

from ringcoll._launch.mpiexec import find_mpiexec

OUTCOMES = {"failure": "failed", "error": "error", "skipped": "skipped"}


def outcome_of(case):
    kinds = [each for each in case if each.tag in OUTCOMES]
    if [each.get("type") for each in kinds] == ["pytest.xfail"]:
        return "xfailed"
    return " and ".join(OUTCOMES[each.tag] for each in kinds) or "passed"


@pytest.mark.parametrize("ranks", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 5))])
def test_the_sample_suite(ranks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/programs/sample_suite.py", "test_sample.py")
    options = "--junitxml=report.xml", "-o", "junit_logging=system-out", "--tb=short"
    job = run([find_mpiexec().path, "-n", str(ranks), sys.executable, "-m", "pytest", *options])
    assert job.returncode == 1, job.stdout + job.stderr
    assert job.stdout.count("test session starts") == 1
    assert len(re.findall(r"29 failed, 29 passed, 4 skipped, 3 xfailed, 4 errors", job.stdout)) == 1

    cases = ElementTree.parse("report.xml").findall(".//testcase")
    assert len(cases) == 68
    for case in cases:
        assert outcome_of(case) == re.match("test_([a-z]+)", case.get("name"))[1], case.attrib
    texts = {case.get("name"): "".join(case.itertext()) for case in cases}
    # It is the only failure in which nothing else has gone wrong.
    assert [name for name in texts if "PeerError" in texts[name]] == [
        "test_failed_by_returning_early"
    ]
    assert "rank 1 has ended the call of" in texts["test_failed_by_returning_early"]
    one = texts["test_failed_before_a_call[1-ring]"]
    assert "in fail_on" in one and re.findall(r"output of rank (\d)", one) == ["1"]
    assert re.findall(r"(.*) failed: ", one) == ["rank 1"]
    assert "rank 1 failed: AssertionError: planted" in texts["test_failed_before_a_finally"]
    others = {2: "rank 1", 3: "ranks 1, 2", 5: "ranks 1-4"}[ranks]
    assert re.findall(r"(.*) failed: ", texts["test_failed_alike_on_all_but_the_first"]) == [others]
    assert re.findall(r"(.*) failed: (\w+)", texts["test_failed_in_two_ways"]) == [
        ("rank 1", "AssertionError"),
        ("rank 0", "KeyError"),
    ]
