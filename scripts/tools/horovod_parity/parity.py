"""Runs probe.py on real Horovod and on ringcoll, and lists where they differ.

python scripts/tools/horovod_parity/parity.py PATH_TO_HOROVODS_ENVIRONMENT
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROBE = Path(__file__).with_name("probe.py")
RUN_PROGRAM = "import horovod; print(horovod.run(lambda a, b: a * b, (6,), {'b': 7}, np=2))"
# Each is in docs/horovod.md.
DELIBERATE = {
    "bfloat16",
    "not contiguous",
    "SyncBatchNorm on a CPU",
    "SyncBatchNorm in eval",
    "allgather of scalars",
    "start_timeline",
    "negative splits",
    "sparse_as_dense with Adam",
}


def outcomes(folder, ranks):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "outcomes.json")
        run(folder, "mpiexec", "-n", str(ranks), "python", PROBE, path)
        return json.loads(path.read_text())


def run(folder, *command):
    variables = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    job = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    if job.returncode:
        sys.exit(job.stdout + job.stderr)
    return job.stdout


def agree(a, b, tolerance):
    if isinstance(a, dict) and isinstance(b, dict):
        return agree(sorted(a.items()), sorted(b.items()), tolerance)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(agree(x, y, tolerance) for x, y in zip(a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance)
    return a == b


def main():
    theirs_folder, ours_folder = Path(sys.argv[1], "bin").absolute(), Path(sys.executable).parent
    surprises = 0
    for ranks in (2, 4):
        compared, differing = set(), {}
        for theirs, ours in zip(outcomes(theirs_folder, ranks), outcomes(ours_folder, ranks)):
            for title in theirs | ours:
                compared.add(title)
                pair = theirs.get(title, "absent"), ours.get(title, "absent")
                if not agree(*pair, 2e-3 if "16" in title else 1e-5):
                    differing.setdefault(title, pair)
        for title in sorted(differing.keys() - DELIBERATE):
            surprises += 1
            print(
                "{}\n  Horovod:  {!s:.200}\n  ringcoll: {!s:.200}".format(title, *differing[title])
            )
        deliberate = len(differing.keys() & DELIBERATE)
        print(
            f"{ranks} ranks: {len(compared)} cases, {len(differing)} differ, {deliberate} by design"
        )
    for folder in (theirs_folder, ours_folder):
        surprises += not run(folder, "python", "-c", RUN_PROGRAM).endswith("[42, 42]\n")
    return bool(surprises)


if __name__ == "__main__":
    sys.exit(main())
