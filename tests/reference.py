"""Seeded inputs, and the results that ringcoll promises, worked out independently."""

import functools
import os

import ml_dtypes
import numpy as np

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = [np.dtype(np.float16), BFLOAT16]
FLOATS = HALVES + [np.dtype(code) for code in "fdg"]
COMPLEXES = [np.dtype(code) for code in "FDG"]
INTEGERS = [np.dtype(code) for code in "bhiqBHIQ"]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS, *COMPLEXES]
ONLY_MOVED = [np.dtype(code) for code in ("S3", "U2", "M8[s]", "m8[ms]", "i4,S1,f8")]
UFUNCS = {
    "sum": np.add,
    "average": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "product": np.multiply,
}


def dtypes_for(op):
    return {
        None: DTYPES + ONLY_MOVED,
        "average": FLOATS + COMPLEXES,
        "adasum": FLOATS + COMPLEXES,
        "min": DTYPES[:-3],
        "max": DTYPES[:-3],
        np.logaddexp: FLOATS,
        np.bitwise_xor: DTYPES[:9],
    }.get(op, DTYPES)


def random_array(seed, shape, dtype):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    if dtype in ONLY_MOVED:
        raw = rng.integers(1, 128, (*shape, dtype.itemsize), np.uint8)
        raw[..., 1:] *= (np.arange(1, dtype.itemsize) % 4 == 0) | (dtype.kind != "U")
        return raw.view(dtype)[..., 0]
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.4)
    values = rng.normal(size=shape) * 2.0 ** rng.integers(-4, 4, shape)
    if dtype.kind == "c":
        values = values + 1j * rng.normal(size=shape)
    return np.asarray(values).astype(dtype)


def _combine(op, a, b):
    if op == "product" and a.dtype.kind == "c":
        product = np.empty_like(a)
        product.real = a.real * b.real - a.imag * b.imag
        product.imag = a.real * b.imag + a.imag * b.real
        return product
    return UFUNCS.get(op, op)(a, b)


@np.errstate(all="ignore")
def reduce_in_order(parts, op="sum", wide=True):
    """From left to right. A part that is a list is reduced first, in the same way."""
    terms = [x for part in parts for x in (part if isinstance(part, list) else [part])]
    dtype = terms[0].dtype
    working = np.float32 if dtype in HALVES else dtype

    def add(a, b):
        a, b = (x if wide else x.astype(dtype).astype(working) for x in (a, b))
        return _combine(op, a, b)

    def value(part):
        is_sum = isinstance(part, list)
        return functools.reduce(add, map(value, part)) if is_sum else part.astype(working)

    total = np.asarray(value(list(parts)))
    if op == "average":
        reals = np.ascontiguousarray(total).view(total.real.dtype)
        total = (reals / reals.dtype.type(len(terms))).view(total.dtype)
    return total.astype(dtype)


def hosts_of(ranks):
    """The world's ranks by host. MPICH may have been told to deal them to pretend hosts in turn."""
    count = int(os.environ.get("MPIR_CVAR_NUM_CLIQUES", 1))
    return [list(range(host, ranks, count)) for host in range(min(count, ranks))]


def _ending_on(index, items):
    return items[index + 1 :] + items[: index + 1]


def reduce_scatter(inputs, rank, axis=0, op="sum", wide=True, sizes=None, hosts=None):
    """Chunk `rank` is summed round each host, and then round the hosts, to end on `rank`."""
    hosts = hosts or hosts_of(len(inputs))
    cuts = len(inputs) if sizes is None else np.cumsum(sizes)[:-1]
    ((home, place),) = [(at, host.index(rank)) for at, host in enumerate(hosts) if rank in host]
    sums = [
        [np.array_split(inputs[r], cuts, axis)[rank] for r in _ending_on(place % len(host), host)]
        for host in _ending_on(home, hosts)
    ]
    return reduce_in_order(sums, op, wide)


def allreduce(inputs, op="sum", wide=True, hosts=None):
    flat = [x.ravel() for x in inputs]
    chunks = [reduce_scatter(flat, r, 0, op, wide, hosts=hosts) for r in range(len(inputs))]
    return np.concatenate(chunks).reshape(inputs[0].shape)


def adasum(inputs):
    def pair(a, b=None):
        if b is None:
            return a
        dot, norms = np.vdot(a, b).real, (np.vdot(a, a).real, np.vdot(b, b).real)
        first, second = (1 if norm < 1.5e-154 else 1 - dot / (2 * norm) for norm in norms)
        return first * a + second * b

    level = [x.astype(complex if x.dtype.kind == "c" else float) for x in inputs]
    while len(level) > 1:
        level = [pair(*level[at : at + 2]) for at in range(0, len(level), 2)]
    return level[0]


def assert_same_bits(actual, expected):
    """NaNs need only both be NaN, and long doubles' padding is not compared."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() == expected.tobytes():
        return
    assert actual.dtype not in ONLY_MOVED, (actual, expected)
    exact = actual.dtype if actual.dtype.kind in "biuc" else np.longdouble
    via = np.float32 if actual.dtype in HALVES else actual.dtype
    with np.errstate(all="ignore"):
        a, b = (array.astype(via).astype(exact) for array in (actual, expected))
    np.testing.assert_array_equal(a, b)
    if a.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(a[a == a]), np.signbit(b[b == b]))


def _strided(x):
    return np.repeat(x, 2, axis=-1)[..., ::2] if x.ndim else x


def _read_only(x):
    x.flags.writeable = False
    return x


def _unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    moved[...] = x
    return moved


# Each gives an array equal to its argument.
WRITABLE_LAYOUTS = [
    functools.partial(np.array, order="C"),
    functools.partial(np.array, order="F"),
    lambda x: _strided(x.copy()),
    lambda x: x[::-1].copy()[::-1] if x.ndim else x.copy(),
    _unaligned,
]
LAYOUTS = [*WRITABLE_LAYOUTS, lambda x: _read_only(x.copy())]
