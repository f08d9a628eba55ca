"""Injects seeded faults into real jobs, and checks how each job ends, or how it goes on.

python scripts/tools/soak_faults.py --faults 300 --caught 2000
"""

import argparse
import itertools
import os
import random
import re
import subprocess
import sys
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from pretend_hosts import pretend_hosts, unavailable

WORKER = Path(__file__).with_name("soak_worker.py")
PAIRING = Path(__file__).with_name("soak_pairing.py")
WITHOUT_MPI = Path(__file__).with_name("without_mpi.py")
CAUGHT_PER_JOB = 100
ERRORS = {
    "mismatch": "MismatchError",
    "exception": "PeerError",
    "exit": "PeerError",
    "stop": "RingTimeoutError",
    "kill": None,
}
# Under MPICH the third is a ring that mixes the links.
NO_MPI = "no MPI"
LINKS = ["RINGCOLL_LINK=auto", "RINGCOLL_LINK=mpi", "MPIR_CVAR_NUM_CLIQUES=2", NO_MPI]
ALGORITHMS = [f"RINGCOLL_ALGORITHM={name}" for name in ("auto", "ring", "direct")]
LIMIT_SECONDS = 60


def processes_marked(mark):
    """The live processes that have inherited `mark` in their environment."""
    found = []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if mark.encode() in environment.read_bytes():
                found.append(int(environment.parent.name))
    return found


def run_job(command, timeout, on_start=None):
    """The job's status, its output, and what was wrong with the way it ended."""
    mark, problems = uuid.uuid4().hex, []
    variables = os.environ | {"SOAK_MARK": mark, "RINGCOLL_TIMEOUT": str(timeout)}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=variables, text=True, **streams) as job:
        if on_start:
            job.stdout.readline()
            on_start()
        try:
            output = job.communicate(timeout=LIMIT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            job.kill()
            output, problems = "", ["it hung"]
    deadline = time.monotonic() + 3
    while (left := processes_marked(mark)) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in left:
        problems.append(f"process {pid} was left")
        with suppress(ProcessLookupError):
            os.kill(pid, 9)
    return job.returncode, output, problems + ["a wrong result"] * ("WRONG" in output)


def job_command(ranks, link, algorithm, *program):
    start = [sys.executable, "-m", "ringcoll", "run", "-n", ranks, "-x", link]
    if link == NO_MPI:
        start = [sys.executable, WITHOUT_MPI, ranks]
    return list(map(str, ["env", algorithm, *start, *program]))


def inject(seed):
    draw = random.Random(seed)
    fault, ranks = list(ERRORS)[seed % len(ERRORS)], draw.choice([3, 4])
    culprit = draw.randrange(ranks)
    link = LINKS[seed % len(LINKS)]  # so any 20 seeds in a row have each fault on each
    command = job_command(ranks, link, draw.choice(ALGORITHMS), WORKER, seed, fault, culprit)
    status, output, problems = run_job(command, 2 if fault == "stop" else 30)
    # An MPI launcher ends the job before the ranks can name one that was killed.
    error = "PeerError" if (fault, link) == ("kill", NO_MPI) else ERRORS[fault]
    if (status == 0) != (fault == "mismatch"):
        problems.append(f"status {status}")
    for rank in range(ranks):
        must_blame = error and (rank != culprit or fault == "mismatch")
        if must_blame and f"BLAME {rank} {error} [{culprit}]" not in output:
            problems.append(f"rank {rank} did not blame rank {culprit}")
    return Counter([fault]), problems and f"seed {seed}, {fault}: {', '.join(problems)}\n{output}"


def catch_and_go_on(seed, faults):
    """A job that outlives its faults. Returns how many there were of each kind, and any failure."""
    link, algorithm = LINKS[seed % len(LINKS)], random.Random(seed).choice(ALGORITHMS)
    command = job_command(2 + seed % 3, link, algorithm, PAIRING, seed, faults)
    status, output, problems = run_job(command, 30)
    problems += [f"status {status}"] * bool(status)
    counts = re.findall(r"(\w+)=(\d+)", output.partition("CAUGHT")[2].partition("\n")[0])
    failure = problems and f"seed {seed}, caught faults: {', '.join(problems)}\n{output}"
    return Counter({f"caught {fault}": int(count) for fault, count in counts}), failure


def cut_a_link():
    with pretend_hosts(3) as hosts:
        command = hosts.command(range(3), 3, [sys.executable, str(WORKER), "0", "none", "0"])
        status, output, problems = run_job(command, 2, lambda: (time.sleep(0.5), hosts.cut(2)))
    if status == 0 or len(re.findall(r"BLAME [01] RingTimeoutError \[2\]", output)) != 2:
        problems.append("ranks 0 and 1 did not fail naming rank 2")
    return Counter(["cut link"]), problems and f"cut link: {', '.join(problems)}\n{output}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300, help="each in a job of its own")
    parser.add_argument("--caught", type=int, default=2000, help="that the program outlives")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="how many run at once")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(
            pool.map(inject, range(options.first_seed, options.first_seed + options.faults))
        )
        starts = range(0, options.caught, CAUGHT_PER_JOB)
        shares = [min(CAUGHT_PER_JOB, options.caught - start) for start in starts]
        results += pool.map(catch_and_go_on, itertools.count(options.first_seed), shares)
    if reason := unavailable():
        print(f"not cutting a link: {reason}")
    else:
        results.append(cut_a_link())
    failures = [failure for _, failure in results if failure]
    print(*failures, sep="\n")
    print(
        f"{len(failures)} bad endings in {dict(sum((counts for counts, _ in results), Counter()))}"
    )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
