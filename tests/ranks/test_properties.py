"""Random calls against NumPy, bit for bit. Every rank draws the same cases from the same seeds."""

import random

import numpy as np
import pytest
import reference
from mpi4py import MPI
from reference import LAYOUTS, WRITABLE_LAYOUTS, assert_same_bits, random_array

import ringcoll as rc

OPS = ["sum", "average", "min", "max", "product", np.logaddexp, np.bitwise_xor]
SIZE, RANK = rc.size(), rc.rank()


class Case:
    def __init__(self, seed, ops=OPS, least_ndim=1):
        self.draw = draw = random.Random(seed)
        self.seed = seed
        self.op, self.wide = draw.choice(ops), draw.random() < 0.7
        self.axis = draw.choice([0, 0, 1, -1, -2]) if least_ndim else None
        self.grouped = draw.random() < 0.5
        count = draw.choice([0, 1, 2, 5]) if self.grouped else 1
        least_ndim = 2 if self.axis in (1, -2) else least_ndim
        self.shapes = [
            draw.choices([0, 1, 2, 3, 5, 11], [1, 3, 4, 4, 4, 4], k=draw.randint(least_ndim, 3))
            for _ in range(count)
        ]
        # Mostly leave out the types that send a whole group to the NumPy kernels.
        dtypes = [d for d in reference.dtypes_for(self.op) if seed % 4 == 0 or d.char not in "gG"]
        self.dtypes = draw.choices(dtypes, k=count)

    def inputs(self, lengths=None):
        """[tensor][rank]. `lengths[rank]` replaces the length along the axis."""
        tensors = []
        for index, (shape, dtype) in enumerate(zip(self.shapes, self.dtypes)):
            tensors.append([])
            for rank in range(SIZE):
                if lengths:
                    shape[self.axis] = lengths[rank]
                tensors[-1].append(random_array([self.seed, index, rank], shape, dtype))
        return tensors

    def lengths(self):
        return self.draw.choices([0, 1, 2, 4], k=SIZE)

    def check(self, collective, inputs, expected, *arguments, **options):
        """Layouts and the use of `out` differ from rank to rank. A repeat takes the cached path."""
        local = random.Random(f"{self.seed} {RANK}")
        same_shapes = all(x[RANK].shape == want.shape for x, want in zip(inputs, expected))
        function = getattr(rc, f"grouped_{collective}" if self.grouped else collective)
        for layouts in (LAYOUTS, LAYOUTS[:1], LAYOUTS[:1]):
            writable = [layout for layout in layouts if layout in WRITABLE_LAYOUTS]
            mode = local.choice(["new", "out", "in place"][: 2 + same_shapes])
            mode = "new" if collective == "all_to_all" else mode
            xs = [
                local.choice(writable if mode == "in place" else layouts)(x[RANK]) for x in inputs
            ]
            outs = (
                xs
                if mode == "in place"
                else [local.choice(writable)(np.zeros_like(e)) for e in expected]
            )
            out = {} if mode == "new" else {"out": outs if self.grouped else outs[0]}
            results = function(xs if self.grouped else xs[0], *arguments, **out, **options)
            assert not out or results is out["out"]
            results = results if self.grouped else [results]
            for result, want in zip(results, expected, strict=True):
                assert_same_bits(result, want)
            if mode != "in place":
                assert all(x.tobytes() == before[RANK].tobytes() for x, before in zip(xs, inputs))


SEEDS = range(40 if SIZE < 5 else 16)


def test_allreduce(ring):
    for seed in SEEDS:
        case = Case(seed, least_ndim=0)
        inputs = case.inputs()
        expected = [reference.allreduce(x, case.op, case.wide) for x in inputs]
        case.check("allreduce", inputs, expected, op=case.op, wide=case.wide, comm=ring)


def test_reduce_scatter(ring):
    for seed in SEEDS:
        case = Case(100 + seed)
        sizes = case.lengths() if seed % 2 else None
        inputs = case.inputs(sizes and [sum(sizes)] * SIZE)
        expected = [
            reference.reduce_scatter(x, RANK, case.axis, case.op, case.wide, sizes) for x in inputs
        ]
        options = {"op": case.op, "wide": case.wide, "sizes": sizes or "balanced", "comm": ring}
        case.check("reduce_scatter", inputs, expected, case.axis, **options)


def test_all_gather(ring):
    for seed in SEEDS:
        case = Case(200 + seed, ops=["sum"])
        inputs = case.inputs(case.lengths() if seed % 2 else None)
        expected = [np.concatenate(x, case.axis) for x in inputs]
        case.check("all_gather", inputs, expected, case.axis, comm=ring)


def test_broadcast(ring):
    for seed in SEEDS:
        case, root = Case(300 + seed, ops=["sum"], least_ndim=0), seed % SIZE
        inputs = case.inputs()
        case.check("broadcast", inputs, [x[root] for x in inputs], root, comm=ring)


def test_all_to_all(ring):
    for seed in SEEDS:
        case = Case(400 + seed, ops=["sum"])
        if case.grouped:
            continue
        sizes = [case.lengths() for _ in range(SIZE)] if seed % 2 else [case.lengths()] * SIZE
        inputs = case.inputs(list(map(sum, sizes)))
        parts = [np.split(x, np.cumsum(s)[:-1], case.axis)[RANK] for x, s in zip(inputs[0], sizes)]
        expected = [np.concatenate(parts, case.axis)]
        case.check("all_to_all", inputs, expected, case.axis, sizes=sizes[RANK], comm=ring)


def test_adasum(ring):
    for seed in SEEDS[::2]:
        case = Case(500 + seed, ops=["adasum"])
        inputs = case.inputs()
        xs = [x[RANK] for x in inputs]
        results = rc.grouped_allreduce(xs, op="adasum", comm=ring)
        options = {"op": "adasum", "sizes": "balanced", "comm": ring}
        chunks = rc.grouped_reduce_scatter(xs, case.axis, **options)
        for x, result, chunk in zip(inputs, results, chunks):
            want = reference.adasum(x)
            error = {2: 2e-2, 4: 1e-5}.get(result.real.itemsize, 1e-11)
            close = {"rtol": error, "atol": error}
            np.testing.assert_allclose(result.astype(want.dtype), want, **close)
            part = np.array_split(want, SIZE, case.axis)[RANK]
            np.testing.assert_allclose(chunk.astype(want.dtype), part, **close)
            everyones = rc.all_gather(np.frombuffer(result.tobytes(), np.uint8)[None])
            assert (everyones == everyones[0]).all()
        case.check(
            "allreduce", inputs, [rc.allreduce(x, op="adasum") for x in xs], op="adasum", comm=ring
        )


@pytest.mark.parametrize("dtype", ["f", "e", reference.BFLOAT16], ids=str)
@pytest.mark.parametrize("count", [3001, 700_001])
def test_sizes_beyond_one_block_and_one_segment(dtype, count):
    inputs = [random_array(rank, count, dtype) for rank in range(SIZE)]
    assert_same_bits(rc.allreduce(inputs[RANK], op="mean"), reference.allreduce(inputs, "average"))


def test_outputs_large_enough_to_bypass_the_cache(needs):
    needs(2, 3)
    base = np.arange(1031 * 4099 * SIZE, dtype=np.int32).reshape(1031, -1)
    x, total = base + RANK, base * SIZE + sum(range(SIZE))
    assert_same_bits(rc.allreduce(x), total)
    chunk = rc.reduce_scatter(x, 1)
    assert_same_bits(chunk, np.split(total, SIZE, 1)[RANK])
    assert_same_bits(rc.all_gather(chunk, 1), total)


@pytest.mark.slow
def test_a_piece_over_two_gibibytes():
    big = 2**31 + 5
    x = np.full(big if RANK == 0 else 3, RANK + 1, np.uint8)
    x[-1] = 200
    result = rc.all_gather(x)
    assert result.shape == (big + 3 * (SIZE - 1),)
    assert result[: big - 1].min() == result[: big - 1].max() == 1
    assert result[big - 1 : big + 3].tolist() == [200, 2, 2, 200]
    assert MPI.COMM_WORLD.allreduce(1) == SIZE
