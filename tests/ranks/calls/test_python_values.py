"""Python's own values follow Python, and NumPy's follow NumPy."""

import math
import operator
import random
import signal
from collections import UserList, deque
from functools import reduce
from itertools import accumulate

import numpy as np
import pytest
from mpi4py import MPI

import ringcoll as rc

OPS = {
    "sum": operator.add,
    "prod": operator.mul,
    "min": min,
    "max": max,
    np.bitwise_xor: operator.xor,
    np.bitwise_and: operator.and_,
    np.lcm: math.lcm,
    np.gcd: math.gcd,
}


def assert_same(result, expected):
    assert (type(result), result) == (type(expected), expected)


def test_integers_of_any_size_are_exact(ring, rank, size):
    """Small and large ones alternate, so that each is tried as a repeat of the other."""
    draw = random.Random(0)
    for op, combine in OPS.items():
        for bits in (3, 62 // size, 3, 62, 63, 64, 3, 200):
            values = [draw.choice([1, -1]) * (2**bits - draw.randrange(2)) for _ in range(size)]
            values[draw.randrange(size)] = draw.choice([values[0], 5])
            assert_same(rc.allreduce(values[rank], op=op, comm=ring), reduce(combine, values))
            assert_same(
                rc.scan(values[rank], op=op, comm=ring), [*accumulate(values, combine)][rank]
            )


def test_the_largest_machine_integers(ring, size):
    for value in (1, 2**63 // size - 1, 2**63 // size + 1, 2**63 - 1, -(2**63), 2**63):
        assert_same(rc.allreduce(value, comm=ring), value * size)
        assert_same(rc.allreduce(value, op="max", comm=ring), value)
        assert_same(rc.allreduce(value, op="mean", comm=ring), value * size / size)


def test_bools_count(ring, rank, size):
    for _ in range(2):
        assert_same(rc.allreduce(True, comm=ring), size)
        assert_same(rc.allreduce(rank == 0, op="mean", comm=ring), 1 / size)
        assert_same(rc.allreduce(True if rank else 5, comm=ring), size + 4)
        assert_same(rc.scan(True, exclusive=True, comm=ring), rank)
        assert_same(rc.reduce(True, comm=ring), None if rank else size)
        for op in ("max", MPI.LOR, MPI.BOR):
            assert_same(rc.allreduce(rank == 0, op=op, comm=ring), True)
        assert rc.all_gather(True, comm=ring).dtype == bool
        assert_same(rc.allreduce(np.True_, comm=ring), np.True_)


def test_numbers_of_different_types_mix(ring, rank, size, needs):
    needs(2)
    for _ in range(2):
        own = sum([0.5] * rank)
        assert_same(rc.allreduce(own, comm=ring), size * (size - 1) / 4)
        assert_same(rc.allreduce(own, op="mean", comm=ring), (size - 1) / 4)
        assert_same(rc.allreduce(own, op="min", comm=ring), 0)
        assert_same(rc.scan(own, comm=ring), rank * (rank + 1) / 4 if rank else 0)
        assert_same(
            rc.scan(own, exclusive=True, comm=ring), sum(sum([0.5] * r) for r in range(rank))
        )
        assert_same(rc.allreduce(1j if rank else 2, comm=ring), 2 + (size - 1) * 1j)
        assert_same(rc.allreduce(0.5 if rank else 2**80 + 1, op="max", comm=ring), 2**80 + 1)
        assert math.isnan(rc.allreduce(math.nan if rank else 1, op="max", comm=ring))
        assert rc.allreduce(4.0 if rank == 1 else 3 * (not rank), op=np.hypot, comm=ring) == 5


def test_a_rank_with_no_data_changes_no_bits(rank, size):
    for seed in range(20):
        own = random.Random(seed * size + rank).random()
        assert rc.allreduce(own if rank else 0) == rc.allreduce(own if rank else 0.0)


def test_a_python_number_beside_numpy_scalars(rank, size, needs):
    needs(2)
    assert_same(rc.allreduce(sum(np.ones(rank, "f"))), np.float32(sum(range(size))))
    with pytest.raises(rc.MismatchError, match="float64"):
        rc.allreduce(np.int64(1) if rank else 0.5)
    with pytest.raises(rc.MismatchError, match="bool"):
        rc.allreduce(np.True_ if rank else 1)
    assert np.isnan(rc.allreduce(np.float32(1) if rank else math.nan))
    with pytest.raises(rc.PeerError if rank else ValueError, match="does not fit"):
        rc.allreduce(np.int64(1) if rank else 2**70)
    with pytest.raises(OverflowError):
        rc.allreduce(0.5 if rank else 10**400)
    assert rc.allreduce(1) == size


def test_numpy_keeps_its_rules(ring, size):
    for _ in range(2):
        assert_same(rc.allreduce(np.float32(1), comm=ring), np.float32(size))
        assert_same(rc.allreduce(np.uint8(200), comm=ring), np.uint8(200 * size % 256))
        assert_same(rc.allreduce(np.array(1.0), comm=ring), np.array(float(size)))
        assert rc.allreduce([True, False], comm=ring).tolist() == [True, False]
        assert_same(rc.allreduce(0.5, comm=ring), size / 2)
        assert_same(rc.allreduce(1j, comm=ring), size * 1j)


@pytest.mark.parametrize(
    "value", [2**127 + 1, 2**63, -5, True, 0.1, b"ab\0\0", b"\0", b"", "é\0", "", "text"], ids=ascii
)
def test_broadcast_gives_the_roots_value(rank, size, value):
    for placeholder in (None, 0, type(value)(), 2**99):
        assert_same(rc.broadcast(value if rank == size - 1 else placeholder, size - 1), value)
    assert_same(rc.broadcast(None if rank else np.float16(3)), np.float16(3))
    state = rc.grouped_broadcast({"a": 0 if rank else value, "b": np.full(2, rank)})
    assert_same(state["a"], value)
    assert state["b"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("value_of", "kind"),
    [
        (lambda rank: rank, "i"),
        (lambda rank: sum([0.5] * rank), "f"),
        (lambda rank: "host" * rank, "U"),
        (lambda rank: 2**70 + rank, "O"),
        (lambda rank: 0.5 if rank else 2**53 + 1, "O"),
        (lambda rank: -1 if rank else 2**63 + 1, "O"),
        (lambda rank: b"a" + b"\0" * rank, "O"),
    ],
)
def test_gathering_keeps_every_value(rank, size, needs, value_of, kind):
    needs(2)
    expected = list(map(value_of, range(size)))
    result, sizes = rc.all_gather(value_of(rank), return_sizes=True)
    assert (result.tolist(), result.dtype.kind, sizes) == (expected, kind, [1] * size)
    gathered = rc.gather(value_of(rank))
    assert gathered is None if rank else gathered.tolist() == expected


def test_text_and_numbers_do_not_mix(rank, needs):
    needs(2)
    with pytest.raises(rc.MismatchError, match="dtype"):
        rc.all_gather("1" if rank else 1)


def test_pairs_are_located_as_mpi4py_does(ring, rank, size):
    draw = random.Random(1)
    for kind in (float, int, np.float32, lambda n: n << 70):
        for op in (MPI.MINLOC, MPI.MAXLOC) * 3:
            own = [(kind(draw.randrange(3)), size - each) for each in range(size)][rank]
            result, expected = (
                rc.allreduce(own, op=op, comm=ring),
                MPI.COMM_WORLD.allreduce(own, op),
            )
            assert_same(result, expected)
            assert_same(result[0], expected[0])
    value, index = rc.allreduce((math.nan if rank == size - 1 else 1, rank), op="minloc", comm=ring)
    assert math.isnan(value) and index == size - 1
    assert rc.grouped_allreduce({"k": (-1.0 * rank, rank)}, op="minloc") == {
        "k": (1 - size, size - 1)
    }


def test_a_group_of_numbers_and_arrays(ring, rank, size):
    for count in (1, 2**62, 1, 2**90):
        xs = {"n": count, "x": np.ones(2), "ok": True, "loss": sum([0.5] * rank), "s": np.int8(1)}
        result = rc.grouped_allreduce(xs, comm=ring)
        assert result.pop("x").tolist() == [size] * 2
        expected = {"n": count * size, "ok": size, "s": np.int8(size)}
        expected["loss"] = sum(sum([0.5] * each) for each in range(size))
        for key, value in expected.items():
            assert_same(result[key], value)


def test_a_disagreement_beside_a_large_integer_is_still_named(rank, needs):
    needs(2)
    with pytest.raises(rc.MismatchError, match=r"shape \(2,\) for tensor 'x'"):
        rc.grouped_allreduce({"n": 2**70, "x": np.ones(2 if rank == 1 else 3)})
    with pytest.raises(rc.MismatchError, match="op=Max"):
        rc.allreduce(2**70, op="max" if rank == 1 else "sum")


def test_a_list_that_numpy_would_change_is_refused(size):
    queues = deque([2**53 + 1, 0.5]), [deque([2**53 + 1]), UserList([0.5])]
    for x in ([2**63 + 1, -1], [[2**53 + 1], [0.5]], [b"a\0", b"bc"], ("a", "b\0"), *queues):
        with pytest.raises(ValueError, match="would change the list's"):
            rc.all_gather(x)
    assert rc.all_gather([2**60, 0.5]).tolist() == [2**60, 0.5] * size
    assert rc.all_gather(["a", "bc"]).tolist() == ["a", "bc"] * size


def test_an_enum_is_a_number(size):
    assert rc.allreduce(signal.SIGINT) == size * signal.SIGINT
