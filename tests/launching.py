"""Starts real jobs from tests that themselves run outside MPI."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ringcoll._launch.mpiexec import find_mpiexec

ROOT = Path(__file__).parent.parent
# Under MPICH: the even ranks on one host, and the odd ones on another.
TWO_HOSTS = {"MPIR_CVAR_NUM_CLIQUES": "2"}
needs_pretend_hosts = pytest.mark.usefixtures("mpich")
RINGCOLL = (sys.executable, "-m", "ringcoll")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")


def mpiexec(ranks, *arguments, timeout=120, **variables):
    command = [find_mpiexec().path, "-n", str(ranks), sys.executable, *arguments]
    return run(command, timeout=timeout, **variables)


def run(command, timeout=120, **variables):
    with subprocess.Popen(
        command,
        env=os.environ | variables,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as job:
        try:
            output, errors = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # unlike a kill, this lets the launcher end its ranks
            try:
                said = job.communicate(timeout=10)
            finally:
                job.kill()
            raise AssertionError(f"still running after {timeout} s: {said}") from None
    return subprocess.CompletedProcess(command, job.returncode, output, errors)


def output_of(job):
    assert job.returncode == 0, job.stdout + job.stderr
    return job.stdout


def run_on_ranks(ranks, *options, **variables):
    command = (
        "-m",
        "pytest",
        "-p",
        "no:cacheprovider",
        "--with-mpi",
        "-q",
        "--tb=short",
    )
    job = mpiexec(ranks, *command, *options, timeout=600, **variables)
    assert len(re.findall(r"\d+ passed", output_of(job))) == 1
