import sys

import pytest
from launching import ROOT, output_of, run
from pretend_hosts import pretend_hosts, unavailable


@pytest.mark.parametrize(
    "listed", [pytest.param([0, 1], marks=pytest.mark.slow), [0, 1, 0, 1]], ids=["once", "twice"]
)
def test_only_each_hosts_sum_crosses_the_network(listed):
    if reason := unavailable():
        pytest.skip(reason)
    with pretend_hosts(2) as hosts:
        program = [sys.executable, ROOT / "tests/programs/across_hosts.py"]
        job = run(hosts.command(listed, 4, program), PYTHONPATH=str(ROOT / "tests"))
    # 2(H-1)/H of the data leaves each host. A flat ring would send 1.5, and one in rank order 3.
    assert float(output_of(job)) == pytest.approx(1, rel=0.1)
