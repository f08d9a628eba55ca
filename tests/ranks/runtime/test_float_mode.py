"""One rank's floating-point mode changes no rank's bits, and is as it was afterwards."""

import ctypes
import platform
from contextlib import contextmanager

import numpy as np
import pytest

import ringcoll as rc

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it sets x86's registers")
libm = ctypes.CDLL(None)
MXCSR, FLUSH_BITS, UPWARD = 7, 0x8040, 0x800


@contextmanager
def in_mode(mode):
    libm.fegetenv(before := (ctypes.c_uint32 * 8)())
    if mode == "flush":
        changed = type(before)(*before)
        changed[MXCSR] |= FLUSH_BITS
        libm.fesetenv(changed)
    elif mode == "upward":
        libm.fesetround(UPWARD)
    try:
        yield
    finally:
        libm.fesetenv(before)


def sensitive_sums(tiny=5e-324, small=1e-30):
    return (tiny + tiny).hex(), (1 + small).hex()


@pytest.mark.parametrize("mode", ["flush", "upward"])
def test_the_mode_changes_no_bits(ring, rank, mode):
    draw, calls = np.random.default_rng(rank), []
    for dtype in "efdgF":
        for scale in (1, np.finfo(dtype).smallest_normal):
            x = (draw.normal(size=200) * scale).astype(dtype)
            calls += [(x[:n], op) for n in (2, 200) for op in ("sum", "mean", "prod", "adasum")]
    calls += [(1e-310 * (rank + 1), "max"), (1e-310 * rank or 0, "mean"), (0.1 * rank or 3, "sum")]

    def bits():
        return [np.asarray(rc.allreduce(x, op=op, comm=ring)).tobytes() for x, op in calls]

    expected, usual = bits(), sensitive_sums()
    with in_mode(mode if rank == 0 else None):
        changed = sensitive_sums()
        results, after = bits(), sensitive_sums()
    assert results == expected
    assert after == changed and (changed != usual) == (rank == 0)


@pytest.mark.parametrize("mode", ["flush", "upward"])
@pytest.mark.parametrize("dtype", ["f", "d"])
def test_exact_sums(ring, mode, dtype):
    tiny = np.finfo(dtype).smallest_subnormal
    xs = np.random.default_rng(0).normal(size=(2, 100)).astype(dtype)
    xs = [xs[0], xs[0] * tiny * 1000, xs[1] * np.sqrt(tiny) * 100, [tiny, 1e-320]]

    def results():
        functions = rc.exact.sum, rc.exact.mean, rc.exact.norm
        return [function(x, comm=ring).tobytes() for function in functions for x in xs]

    expected = results()
    with in_mode(mode):
        before, found, after = sensitive_sums(), results(), sensitive_sums()
    assert found == expected and before == after != sensitive_sums()
