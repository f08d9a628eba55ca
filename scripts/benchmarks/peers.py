"""Each peer's own environment, and how to start a job in it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
MPI_PACKAGES = {"MPICH": "mpich", "Open MPI": "openmpi", "Intel MPI": "impi-rt"}
HOROVOD = ["horovod=0.28.1=cpu_mpi_mpich*", "pytorch=2.1.*=cpu*", "numpy<2", "mpi4py"]
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "I_MPI_PIN_DOMAIN": "core",
    "HOROVOD_CACHE_CAPACITY": "16384",  # or a group of 1,000 overflows it, and is ten times slower
}


def environment_of(peer):
    """Its folder of programs, installed if need be; None if this platform lacks it."""
    if peer not in (*MPI_PACKAGES, "Horovod"):
        return Path(sys.executable).parent
    folder = ROOT / f".venv-peer-{peer.lower().replace(' ', '-')}"
    if peer == "Horovod":
        steps = [["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *HOROVOD]]
    else:
        install = [folder / "bin/pip", "install", "-q", "-e", ROOT, MPI_PACKAGES[peer]]
        steps = [[sys.executable, "-m", "venv", folder], install]
    try:
        for step in [] if (folder / "bin/mpiexec").exists() else steps:
            subprocess.run(step, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"skipping {peer}, which does not install here: {error}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return folder / "bin"


def measure(peer, ranks, script, *arguments):
    """The script's reports, as (title, seconds by rival)."""
    if not (programs := environment_of(peer)):
        return []
    # Gloo and Horovod work in helper threads, and are several times slower if those are bound too.
    bound = peer in MPI_PACKAGES and ranks <= len(os.sched_getaffinity(0))
    flags = ["--bind-to", "core" if bound else "none"]
    flags = {"Open MPI": [*flags, "--oversubscribe"], "Intel MPI": []}.get(peer, flags)
    program = [programs / "python", Path(__file__).with_name(script), *map(str, arguments)]
    print(f"{script} on {ranks} ranks with {peer}", file=sys.stderr, flush=True)
    job = subprocess.run(
        [programs / "mpiexec", "-n", str(ranks), *flags, *program],
        env=os.environ | VARIABLES | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if job.returncode:
        sys.exit(job.stdout + job.stderr)
    reports = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
    return [(report["title"], report["seconds"]) for report in reports]
