"""What the pytest plugin adds to a passing test: python plugin_cost.py [RANKS ...]"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from ringcoll._launch.mpiexec import find_mpiexec

TESTS, RUNS = 2000, 5
SUITE = f"""
import time, pytest, ringcoll as rc

@pytest.mark.parametrize("number", range({TESTS} + 1))
def test_sum(number, starts=[]):
    assert rc.allreduce(number) == number * rc.size()
    starts.append(time.perf_counter())
    if number == {TESTS} and rc.rank() == 0:
        open("seconds", "w").write(str(starts[-1] - starts[0]))
"""


def microseconds(folder: Path, ranks: int, *options: str) -> float:
    command = [find_mpiexec().path, "-n", str(ranks), sys.executable, "-m", "pytest", "-q"]
    subprocess.run([*command, *options], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return float((folder / "seconds").read_text()) / TESTS * 1e6


with tempfile.TemporaryDirectory() as name:
    (Path(name) / "test_sums.py").write_text(SUITE)
    for ranks in map(int, sys.argv[1:] or ["2"]):
        runs = [
            (microseconds(Path(name), ranks), microseconds(Path(name), ranks, "-p", "no:ringcoll"))
            for _ in range(RUNS)
        ]
        on, off = map(median, zip(*runs))
        print(f"{ranks} ranks: {on:.0f} µs a test with the plugin, and {off:.0f} µs without")
