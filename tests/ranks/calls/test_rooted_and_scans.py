"""What the differential test does not draw: sizes, identities, records, and their errors."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
from mpi4py import MPI
from reference import assert_same_bits, random_array

import ringcoll as rc


@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("count", [3, 3301])
def test_scan_has_the_bits_of_cumsum(ring, rank, size, dtype, count):
    inputs = np.array([random_array(each, count, dtype) for each in range(size)])
    totals = np.cumsum(inputs, axis=0)
    assert_same_bits(rc.scan(inputs[rank], comm=ring), totals[rank])
    before = totals[rank - 1] if rank else np.zeros(count, dtype)
    assert_same_bits(rc.scan(inputs[rank], exclusive=True, comm=ring), before)


@pytest.mark.parametrize(
    ("op", "value", "identity"),
    [
        ("product", 2.5, 1),
        ("min", 2.5, np.inf),
        ("max", np.float16(2), -np.inf),
        ("max", np.int8(2), -128),
        (MPI.BAND, np.uint8(2), 255),
        (MPI.LAND, False, True),
    ],
    ids=lambda each: "mpi-op" if isinstance(each, MPI.Op) else str(each),
)
def test_an_exclusive_scan_gives_rank_0_the_identity(rank, op, value, identity):
    for _ in range(2):
        result = rc.scan(value, exclusive=True, op=op)
        assert rank > 1 or result == (value if rank else identity)


@pytest.mark.parametrize("dtype", ["f8,i4", np.dtype("f4,i8", align=True), "i2,u1"], ids=str)
def test_maxloc_and_minloc_take_the_lowest_index_of_a_tie(ring, rank, size, dtype):
    values = np.random.default_rng(0).integers(0, 3, (size, 500))
    x = np.zeros(500, dtype)
    x["f0"], x["f1"] = values[rank], rank
    for op, best, where in ((MPI.MAXLOC, np.max, np.argmax), (MPI.MINLOC, np.min, np.argmin)):
        result = rc.allreduce(x, op=op, comm=ring)
        assert (result["f0"] == best(values, 0)).all() and (result["f1"] == where(values, 0)).all()


def test_all_gather_returns_sizes(ring, rank, size):
    for turn in (0, 0, 1, 0):
        lengths = [(each + turn) % 3 for each in range(size)]
        x, out = np.ones((2, lengths[rank])), np.zeros((2, sum(lengths)))
        assert rc.all_gather(x, 1, return_sizes=True, comm=ring)[1] == lengths
        result, sizes = rc.submit(
            rc.all_gather, x, 1, return_sizes=True, out=out, comm=ring
        ).result()
        assert result is out and sizes == lengths and out.all()


@pytest.mark.parametrize("share", [2, 1201])
def test_the_halves_in_place(any_path, rank, size, share):
    mine = slice(rank * share, (rank + 1) * share)
    for turn in range(2):
        full = random_array([turn, rank], size * share, "f")
        total = rc.allreduce(full, comm=any_path)
        rc.reduce_scatter(full, out=full[mine], comm=any_path)
        assert_same_bits(rc.all_gather(full[mine], out=full, comm=any_path), total)


def test_none_takes_the_roots_shape_and_dtype_each_time(ring, rank, size):
    for x in (np.ones((size, 3), "f"), np.arange(size), np.ones((size, 3), "f")) * 2:
        given = x if rank == size - 1 else None
        assert_same_bits(rc.broadcast(given, size - 1, comm=ring), x)
        assert_same_bits(rc.scatter(given, size - 1, comm=ring), x[rank : rank + 1])
    for value in (2.5, "text", True):
        result = rc.broadcast(None if rank else value, comm=ring)
        assert (type(result), result) == (type(value), value)


def test_nested_groups_keep_their_structure(ring, size):
    Pair = namedtuple("Pair", "first second")

    def tree(n):
        return {"a": [np.full(1, n), 2.0 * n], "b": Pair(n, OrderedDict(c=(np.full(1, n), {})))}

    for _ in range(2):
        assert repr(rc.grouped_allreduce(tree(1), comm=ring)) == repr(tree(size))


def bad_calls(size):
    """The call of most ranks, rank 0's changes to it, rank 0's error, and the message."""
    x = np.ones(2 * size)
    return [
        (rc.reduce, {"root": 1}, {"root": 0}, rc.MismatchError, "root=0"),
        (rc.gather, {"root": 1}, {"root": 0, "out": None}, rc.MismatchError, "root=0"),
        (rc.scatter, {"x": None, "root": 1}, {"x": x, "root": 0}, rc.MismatchError, "root=0"),
        (rc.scatter, {"x": None}, {"x": x, "sizes": [1] * size}, ValueError, "add up to"),
        (rc.scatter, {"x": None}, {"x": x, "out": np.ones(3)}, ValueError, "out has shape"),
        (rc.broadcast, {"x": None}, {}, TypeError, "None is not an array"),
        (rc.gather, {}, {"out": np.ones(1)}, ValueError, "out has shape"),
        (rc.reduce, {}, {"root": size}, ValueError, "is not one of"),
        (rc.scan, {}, {"exclusive": True}, rc.MismatchError, "exclusive=True"),
        (rc.scan, {}, {"op": "mean"}, ValueError, "scan does not take"),
        (rc.all_to_all, {}, {"out": np.ones(1)}, ValueError, "out has shape"),
        (rc.all_to_all, {}, {"concat_axis": 1}, ValueError, "concat_axis 1 is out of range"),
        (rc.gather, {}, {"x": x.astype(object), "out": None}, TypeError, "Python objects"),
        (rc.allreduce, {}, {"op": MPI.MAXLOC}, TypeError, "needs records"),
    ]


@pytest.mark.parametrize("index", range(len(bad_calls(2))))
def test_a_bad_call_raises_on_every_rank_and_writes_nothing(ring, rank, size, needs, index):
    needs(2)
    function, usual, changes, error, message = bad_calls(size)[index]
    out = np.zeros({rc.scatter: 2, rc.gather: 2 * size * size}.get(function, 2 * size))
    options = {"x": np.ones(2 * size), "out": out} | usual | ({} if rank else changes)
    if function is rc.scatter and rank == options.get("root"):
        options["x"] = np.ones(2 * size)
    with pytest.raises(
        rc.PeerError if rank and error is not rc.MismatchError else error, match=message
    ):
        function(**options, comm=ring)
    assert not out.any() and rc.allreduce(1, comm=ring) == size


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [(np.zeros(4), ValueError, "out has shape"), (np.zeros(3, "f"), TypeError, "out has dtype")],
)
def test_a_wrong_out_is_found_once_the_root_has_spoken(ring, rank, needs, wrong, error, message):
    needs(2)
    out = wrong if rank == 1 else np.zeros(3)
    with pytest.raises(error if rank == 1 else rc.PeerError, match=message):
        rc.broadcast(None if rank else np.ones(3), out=out, comm=ring)
    assert not out.any()
