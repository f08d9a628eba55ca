"""Ring collectives for Python programs under MPI.

Start with `allreduce`. Every rank makes the same calls, in the same order.

PYTEST_DONT_REWRITE: pytest would otherwise warn if this is imported before it starts.
"""

import importlib
import sys

__version__ = "0.1.0"

__all__ = [
    "Adasum",
    "Average",
    "Max",
    "Min",
    "MismatchError",
    "PeerError",
    "Product",
    "Ring",
    "RingError",
    "RingTimeoutError",
    "Sum",
    "all_gather",
    "all_to_all",
    "allreduce",
    "barrier",
    "broadcast",
    "empty",
    "exact",
    "gather",
    "grouped_all_gather",
    "grouped_allreduce",
    "grouped_broadcast",
    "grouped_reduce_scatter",
    "rank",
    "reduce",
    "reduce_scatter",
    "reset",
    "scan",
    "scatter",
    "size",
    "stats",
    "submit",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'ringcoll' has no attribute {name!r}")
    _load()
    return globals()[name]


def _load() -> None:
    for module in ("_api", "_errors", "_ops", "_ring"):
        names = vars(importlib.import_module(f"ringcoll.{module}"))
        globals().update({name: names[name] for name in __all__ if name in names})
    importlib.import_module("ringcoll.exact")
    globals().pop("__getattr__", None)  # which slows down every look-up


# `-m ringcoll.mpi4py` runs a program that may set OMP_NUM_THREADS before it imports NumPy.
if "ringcoll.mpi4py" not in sys.orig_argv:
    _load()
