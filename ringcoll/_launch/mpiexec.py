"""Finds the mpiexec of the MPI that mpi4py loads, and speaks its dialect."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ringcoll._errors import RingError
from ringcoll._launch.hosts import LOOPBACK
from ringcoll._transport.mpi.library import intel_providers, no_library

OPEN_MPI, INTEL_MPI, MPICH = "Open MPI", "Intel MPI", "MPICH"

# In a process of its own, so that this one is left free to start MPI or not.
_PROBE = """
import json, os, sys, mpi4py
mpi4py.rc.initialize = False
try:
    from mpi4py import MPI
except Exception as error:
    sys.exit(str(error))
maps = open("/proc/self/maps") if os.path.exists("/proc/self/maps") else []
paths = {line.split(None, 5)[-1].strip() for line in maps if "/libmpi" in line}
print(json.dumps([MPI.get_vendor()[0], sorted(paths)]))
"""
_NAMES = ("mpiexec", "mpirun", "mpiexec.mpich", "mpiexec.openmpi", "mpiexec.hydra")


class Mpiexec(NamedTuple):
    path: str
    family: str

    def command(
        self, ranks: int, hosts: dict[str, int], exports: Iterable[str], extra: list[str]
    ) -> list[str]:
        """Up to the program. `exports` name variables of mpiexec's own that the ranks need."""
        flags = ["-n", str(ranks)]
        placement = ",".join(f"{host}:{count}" for host, count in hosts.items())
        if self.family == OPEN_MPI:
            defaults = {"--oversubscribe": ("oversubscribe", "map-by"), "--allow-run-as-root": ()}
            # It would bind each rank to one core, which the rank's threads would have to share.
            defaults["--bind-to none"] = ("bind-to", "map-by", "rankfile", "cpu-")
            for flag, rivals in defaults.items():
                if not any(rival in word for word in extra for rival in (*rivals, flag)):
                    flags += flag.split()
            flags += ["--host", placement] if hosts else []
            flags += [word for name in exports for word in ("-x", name)]
        elif hosts and self.family == INTEL_MPI:  # which takes counts only from a file
            each = (host for host, count in hosts.items() for _ in range(count))
            flags += ["-hosts", ",".join(each), "-ppn", "1"]
        elif hosts:  # Hydra passes on the whole environment by itself
            if LOOPBACK & hosts.keys() and hosts.keys() - LOOPBACK and "-localhost" not in extra:
                flags += ["-localhost", socket.gethostname()]  # for the others to connect to
            flags += ["-hosts", placement]
        return [self.path, *extra, *flags]

    def environment(self) -> dict[str, str]:
        # Launchers find their helpers on PATH. Last, so that it hides none of the user's programs.
        variables = {"PATH": os.pathsep.join([*os.get_exec_path(), os.path.dirname(self.path)])}
        if self.family == INTEL_MPI:
            defaults = {"I_MPI_PIN": "0"} | intel_providers()
            variables |= {name: os.environ.get(name, value) for name, value in defaults.items()}
        return variables


@cache
def find_mpiexec() -> Mpiexec:
    probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True)
    if probe.returncode:
        raise RingError(no_library(probe.stderr))
    vendor, libraries = json.loads(probe.stdout.splitlines()[-1])
    family = vendor if vendor in (OPEN_MPI, INTEL_MPI) else MPICH
    beside = [folder / "bin" for library in libraries for folder in Path(library).parents[1:4]]
    for folder in dict.fromkeys([*beside, Path(sys.prefix, "bin"), *map(Path, os.get_exec_path())]):
        for name in _NAMES:
            if (folder / name).is_file() and family_of_launcher(str(folder / name)) == family:
                return Mpiexec(str(folder / name), family)
    raise RingError(
        f"mpi4py loads {vendor}, but no mpiexec of that library is beside it or on PATH: "
        "add its bin folder to PATH, or use the site's launcher, such as srun"
    )


def family_of_launcher(path: str) -> str | None:
    environment = os.environ | Mpiexec(path, "").environment()
    try:
        version = subprocess.run(
            [path, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=30,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    marks = {
        b"Intel(R) MPI": INTEL_MPI,
        b"Open MPI": OPEN_MPI,
        b"OpenRTE": OPEN_MPI,
        b"HYDRA": MPICH,
    }
    return next((family for mark, family in marks.items() if mark in version), None)
