"""Prints, as JSON, digests of the results of seeded calls. The bits must not change in a release.

The inputs come from integer arithmetic alone, so no change in NumPy's generators can alter them.
"""

import hashlib
import json

import ml_dtypes
import numpy as np

import ringcoll as rc

DTYPES = ["float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "int32"]
SHAPES = [(3,), (5, 7), (41, 3, 23), (3, 70_001)]


def values(shape, dtype, salt=0):
    counts = np.arange(np.prod(shape), dtype=np.uint64) + np.uint64(1_000_003 * (rc.rank() + salt))
    mixed = counts * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(11)
    reals = ((mixed / 2.0**50 - 4) / 3).reshape(shape)
    if dtype == "complex64":
        return (reals + 1j * values(shape, "float64", 9)).astype(dtype)
    return (reals * (2**30 if dtype == "int32" else 1)).astype(dtype)


def results(op, wide):
    dtypes = [d for d in DTYPES if d != "int32" or op not in ("average", "adasum")]
    xs = [values(s, d) for s in SHAPES for d in dtypes if (d, op) != ("complex64", "max")]
    options = {"op": op, "wide": wide}
    for x in xs:
        yield rc.allreduce(x, **options)
        yield rc.reduce_scatter(x, -1, sizes="balanced", **options)
        yield rc.reduce_scatter(x, sizes=[1] + [0] * (rc.size() - 2) + [len(x) - 1], **options)
    yield from rc.grouped_allreduce(xs, **options)


def digests():
    found = {}
    for op in ("sum", "average", "product", "max", "adasum"):
        for wide in (True, False):
            own = hashlib.sha256(b"".join(x.tobytes() for x in results(op, wide))).digest()
            everyones = rc.all_gather(np.frombuffer(own, np.uint8))
            found[f"{op}, wide={wide}"] = hashlib.sha256(everyones).hexdigest()[:16]
    return found


if __name__ == "__main__":
    found = digests()
    if rc.rank() == 0:
        print(json.dumps(found))
