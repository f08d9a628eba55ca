import sys

import pytest
from launching import ROOT, output_of, run
from pretend_hosts import pretend_hosts, unavailable


@pytest.mark.parametrize("listed", [[0, 1], [0, 1, 0, 1]], ids=["once", "twice"])
def test_the_ring_enters_each_host_once(listed):
    if reason := unavailable():
        pytest.skip(reason)
    with pretend_hosts(2) as hosts:
        program = [sys.executable, ROOT / "tests/programs/across_hosts.py"]
        job = run(hosts.command(listed, 4, program), PYTHONPATH=str(ROOT / "tests"))
    # One rank's 2(N-1)/N leaves the host. In rank order it would be two ranks'.
    assert float(output_of(job)) == pytest.approx(1.5, rel=0.1)
