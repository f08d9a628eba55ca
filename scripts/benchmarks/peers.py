"""Each peer's own environment, and how to start a job in it.

The environments hold no ringcoll. They import this tree, with the C extension that `make` keeps up
to date, so they never go stale.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ringcoll._cli.bench import MALLOC_VARIABLES

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
MPI_PACKAGES = {"MPICH": "mpich", "Open MPI": "openmpi", "Intel MPI": "impi-rt"}
HOROVOD = ["horovod=0.28.1=cpu_mpi_mpich*", "pytorch=2.1.*=cpu*", "numpy<2", "mpi4py"]
VARIABLES = {
    **MALLOC_VARIABLES,
    "PYTHONPATH": str(ROOT),
    "OMP_NUM_THREADS": "1",
    "HOROVOD_CACHE_CAPACITY": "16384",  # or a group of 1,000 overflows it, and is ten times slower
}


class UnavailableError(Exception):
    """This machine cannot run a peer."""


def python_of(peer):
    """The interpreter in the peer's environment, which is installed if need be."""
    folder = ROOT / f".venv-peer-{peer.lower().replace(' ', '-')}"
    if peer == "Horovod":
        steps = [["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *HOROVOD]]
    else:
        install = [folder / "bin/pip", "install", "-q", "mpi4py", "numpy", MPI_PACKAGES[peer]]
        steps = [[sys.executable, "-m", "venv", folder], install]
    try:
        for step in [] if (folder / "bin/mpiexec").exists() else steps:
            subprocess.run(step, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise UnavailableError(f"{peer} does not install here: {error}") from error
    return folder / "bin/python"


def run(command, capture=False, **variables):
    """The folder of the command's program comes first on PATH."""
    path = os.pathsep.join([str(Path(command[0]).parent), *os.get_exec_path()])
    job = subprocess.run(
        list(map(str, command)),
        env=os.environ | VARIABLES | {"PATH": path} | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if capture else None,
        text=True,
    )
    if job.returncode:
        sys.exit(f"{job.stdout or ''}failed with status {job.returncode}: {job.args}")
    return job.stdout


def bench(peer, *flags, **variables):
    """The JSON of `ringcoll bench` on 2 ranks, which also prints its tables."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.json")
        run([python_of(peer), "-m", "ringcoll", "bench", "--json", path, *flags], **variables)
        document = json.loads(path.read_text())
    assert not any(row["mpi_wrong"] for row in document["rows"]), f"{peer} gave a wrong result"
    return document


def reports(command, **variables):
    """What a job prints with `workloads.report`: seconds by rival, by title."""
    lines = run(command, capture=True, **variables).splitlines()
    found = [json.loads(line) for line in lines if line.startswith("{")]
    return {report["title"]: report["seconds"] for report in found}
