"""A sample sort of records, which leaves each rank one range of the keys.

    ringcoll run -n 3 scripts/examples/sample_sort.py

The ranks start with different numbers of records. The result matches a stable sort in one process.
"""

import sys

import numpy as np

import ringcoll as rc

RECORD = np.dtype([("key", "i8"), ("name", "U12"), ("seen", "datetime64[s]")])
SAMPLES = 64  # per rank, on average


def by_key(records):
    return records[np.argsort(records["key"], kind="stable")]


def sample_sort(records):
    records = by_key(records)
    keys, ranks = records["key"], rc.size()
    # One stride for all, so that a rank with more records has more say in the splitters.
    stride = max(rc.allreduce(len(keys)) // (SAMPLES * ranks), 1)
    samples = np.sort(rc.all_gather(keys[::stride], name="samples"))
    if not len(samples):
        return records
    splitters = samples[np.arange(1, ranks) * len(samples) // ranks]
    sizes = np.diff([0, *np.searchsorted(keys, splitters), len(keys)])
    return by_key(rc.all_to_all(records, sizes=sizes, name="records"))


def records_of(rank):
    random = np.random.default_rng(rank)
    records = np.empty(1000 + 701 * rank, RECORD)
    records["key"] = random.integers(2000, size=len(records))
    records["name"] = [f"{rank}-{index}" for index in range(len(records))]
    records["seen"] = random.integers(2**30, size=len(records))
    return records


own = sample_sort(records_of(rc.rank()))
shares, result = rc.gather(len(own)), rc.gather(own)

if rc.rank() == 0:
    expected = by_key(np.concatenate([records_of(rank) for rank in range(rc.size())]))
    matches = np.array_equal(result, expected)
    verdict = "matches" if matches else "differs from"
    print(f"{len(result)} records in shares of {shares.tolist()}: the order {verdict} one process")
    sys.exit(not matches)
