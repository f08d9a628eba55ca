"""Ring collectives for Python programs under MPI.

Start with `allreduce`. Every rank makes the same calls, in the same order.

PYTEST_DONT_REWRITE: pytest would otherwise warn if this is imported before it starts.
"""

from ringcoll._api import (
    all_gather,
    all_to_all,
    allreduce,
    barrier,
    broadcast,
    empty,
    gather,
    grouped_all_gather,
    grouped_allreduce,
    grouped_broadcast,
    grouped_reduce_scatter,
    rank,
    reduce,
    reduce_scatter,
    reset,
    scan,
    scatter,
    size,
    stats,
    submit,
)
from ringcoll._errors import MismatchError, PeerError, RingError, RingTimeoutError
from ringcoll._ops import Adasum, Average, Max, Min, Product, Sum
from ringcoll._ring import Ring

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
