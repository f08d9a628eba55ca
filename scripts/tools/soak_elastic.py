"""Disturbs the elastic digits example, and checks that it comes to no harm.

One run has ranks killed at seeded moments, and must end with an undisturbed run's bits. Another
goes from 3 ranks to 2 and back within an epoch, and must use each sample once.
"""

import argparse
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

HOROVODRUN = Path(sys.executable).with_name("horovodrun")
EXAMPLE = Path(__file__).parent.parent / "examples" / "elastic_digits.py"
STEPS_PER_EPOCH = 57  # on 2 ranks
PATIENCE_SECONDS = 120


class Job:
    def __init__(self, process):
        self.process, self.text = process, ""

    def read_until(self, pattern):
        """The next line's match, or with no pattern None at the output's end."""
        timer = threading.Timer(PATIENCE_SECONDS, self.process.terminate)
        timer.start()
        try:
            for line in self.process.stdout:
                self.text += line
                if pattern and (match := re.search(pattern, line)):
                    return match
        finally:
            timer.cancel()
        self.require(not pattern, f"the job ended without printing {pattern!r}")

    def require(self, condition, complaint):
        if not condition:
            sys.exit(f"{self.text}\n{complaint}")

    def all_of(self, pattern):
        return re.findall(pattern, self.text)


@contextmanager
def running(flags, epochs, pause):
    example = [sys.executable, EXAMPLE, f"--epochs={epochs}", f"--pause={pause}"]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([HOROVODRUN, *flags, *example], text=True, **streams) as process:
        try:
            yield (job := Job(process))
            job.read_until(None)
            job.require(process.wait() == 0, f"the job ended with status {process.returncode}")
        finally:
            process.kill()
    uses = dict(job.all_of(r"epoch (\d+) used each sample (.*) times"))
    job.require(uses == dict.fromkeys(map(str, range(epochs)), "[1]"), "samples were misused")


def kill_ranks(kills, seed):
    chance, epochs = random.Random(seed), 2 + kills // 3
    flags = ["-np", "2", "--min-np", "2", "-H", "localhost:2"]
    with running(flags, epochs, pause=0) as undisturbed:
        pass
    with running(flags, epochs, pause=0.005) as job:
        for step in sorted(chance.sample(range((epochs - 1) * STEPS_PER_EPOCH), kills)):
            ranks = dict(job.read_until(r",(\d)\]<stdout>:process (\d+)").groups() for _ in "01")
            if starting := chance.random() < 0.15:
                time.sleep(chance.uniform(0, 0.5))
            else:
                while int(job.read_until(r"step (\d+)")[1]) < step:
                    pass
                time.sleep(chance.uniform(0, 0.02))  # about two steps and a commit
            os.kill(int(ranks[rank := chance.choice("01")]), signal.SIGKILL)
            print(f"killed rank {rank}", "as it started" if starting else f"after step {step}")
            job.read_until("horovodrun: reset")
    expected = set(undisturbed.all_of(r"weights (\w+)"))
    job.require(len(job.all_of("horovodrun: reset")) == kills, "there were other resets")
    job.require(job.all_of(r"weights (\w+)") == [*expected] * 2, f"expected weights {expected}")
    print(f"{kills} kills: the weights are the undisturbed run's, {expected.pop()}")


def resize():
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "discover")

        def offer(slots):
            (draft := script.with_name("draft")).write_text(f"#!/bin/sh\necho localhost:{slots}\n")
            draft.chmod(0o700)
            draft.replace(script)

        offer(3)
        flags = ["-np", "3", "--min-np", "2", "--host-discovery-script", script]
        with running(flags, epochs=1, pause=0.15) as job:
            for ranks, slots in ((3, 2), (2, 3)):
                job.read_until(f"of epoch 0 on {ranks} ranks")
                offer(slots)
            job.read_until("of epoch 0 on 3 ranks")
    job.require(len(set(job.all_of(r"weights (\w+)"))) == 1, "the ranks' weights differ")
    print("3 ranks, 2 and 3 again: each sample was used once")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    kill_ranks(options.kills, options.seed)
    resize()


if __name__ == "__main__":
    main()
