"""The sections of compare.py for rings with no MPI. Each yields its table."""

import importlib.util
import sys

from peers import HERE, UnavailableError, reports
from tables import Table, number, ratio


def store(quick):
    found = reports(
        [sys.executable, HERE / "fair.py", HERE / "store_cases.py", 3 if quick else 101]
    )
    micros = {title: (s["MPI"] * 1e6, s["store"] * 1e6) for title, s in found.items()}
    rows = [[title, *map(number, pair), ratio(*pair)] for title, pair in micros.items()]
    yield Table("store", ["case", "under MPI, µs", "from a store, µs", "speed-up"], rows)


def generation(quick):
    if not importlib.util.find_spec("transformers"):
        raise UnavailableError("it needs `pip install transformers`")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    program = ["--local-addr=127.0.0.1", HERE / "generation_cases.py", 1 if quick else 9]
    times = {title: seconds * 1e3 for title, seconds in reports([*torchrun, *program]).items()}
    first = next(iter(times.values()))
    rows = [[title, number(time), ratio(first, time)] for title, time in times.items()]
    yield Table("generation", ["how", "ms a token", "speed-up"], rows, "docs/torch.md")
