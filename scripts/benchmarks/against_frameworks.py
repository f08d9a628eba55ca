"""The sections of compare.py for Horovod and Gloo. Each yields its table.

Both work in helper threads, and are several times slower if bound to cores, so no rank is bound.
"""

import sys

from peers import HERE, python_of, reports
from tables import Table, duel

RUN = [sys.executable, "-m", "ringcoll", "run", "-n", 2]
CYCLE_MILLISECONDS = ("0", "0.02", "0.2", "1")


def horovod(quick):
    python, program = python_of("Horovod"), [HERE / "horovod_cases.py", 1 if quick else 5]

    def micros(launcher, **variables):
        print(f"horovod_cases.py with {variables or 'ringcoll'}", flush=True)
        found = reports([*launcher, *program], **variables)
        return {title: (s["time"] - s.get("less", 0)) * 1e6 for title, s in found.items()}

    theirs = {
        cycle: micros([python.with_name("mpiexec"), "-n", 2, python], HOROVOD_CYCLE_TIME=cycle)
        for cycle in (CYCLE_MILLISECONDS[1:2] if quick else CYCLE_MILLISECONDS)
    }
    rows = []
    for title, ours in micros(RUN).items():
        by_cycle = {cycle: round(each[title], 1) for cycle, each in theirs.items()}
        print(f"{title}: Horovod's µs by cycle time: {by_cycle}")
        best = min(by_cycle, key=by_cycle.get)
        rows.append([title, best, *duel(by_cycle[best], ours)])
    header = ["case", "best cycle, ms", "Horovod, µs", "ringcoll, µs", "speed-up"]
    yield Table("speed", header, rows, "docs/horovod.md")


def torch(quick):
    found = reports([*RUN, HERE / "torch_cases.py", 1 if quick else 7])
    rows = [[title, *duel(s["Gloo"] * 1e3, s["ringcoll"] * 1e3)] for title, s in found.items()]
    yield Table("speed", ["case", "Gloo, ms", "ringcoll, ms", "speed-up"], rows, "docs/torch.md")
