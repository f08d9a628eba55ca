"""Runs ringcoll and its peers in turn, and writes the tables and the plot into the docs.

make compare [ARGS="[--quick] SECTION ..."]
"""

import argparse
import sys
import time

from against_frameworks import horovod, torch
from against_mpi import collectives, everyday, exact, link, memory, mpi4py, network
from model import model
from peers import UnavailableError
from store_sections import generation, store

SECTIONS = {
    section.__name__: section
    for section in (
        *(collectives, everyday, mpi4py, link, memory, network, store, exact),
        *(horovod, torch, generation, model),
    )
}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("sections", nargs="*", help=f"default: {' '.join(SECTIONS)}")
parser.add_argument("--quick", action="store_true", help="a trial run that writes no file")
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"no section {', '.join(unknown)}; there are {', '.join(SECTIONS)}")

for name in options.sections or SECTIONS:
    start = time.monotonic()
    try:
        for table in SECTIONS[name](options.quick):
            print(f"\n{table.text()}", flush=True)
            if not options.quick:
                table.write()
    except UnavailableError as error:
        print(f"skipping {name}: {error}", file=sys.stderr)
    print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
