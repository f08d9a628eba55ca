"""Random calls against NumPy, bit for bit. Every rank draws the same cases from the same seeds.

How the arguments are spelled (layout, byte order, library, `out=`, submitted or not) is each
rank's own choice, and every spelling is repeated, so that C's guesses run too.
"""

import random
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest
import reference
from reference import LAYOUTS, WRITABLE_LAYOUTS, assert_same_bits, random_array

import ringcoll as rc

OPS = ["sum", "average", "min", "max", "product", np.logaddexp, np.bitwise_xor]
SIZE, RANK = rc.size(), rc.rank()
SEEDS = range(6 if SIZE < 5 else 3)  # for each path, collective and rank count


@dataclass
class Case:
    """`inputs` and `expected` have this rank's array for each tensor."""

    inputs: list
    expected: list
    options: dict = field(default_factory=dict)
    needs_input: bool = True


class Draw(random.Random):
    def __init__(self, seed, can_group=True):
        super().__init__(seed)
        self.grouped = can_group and self.random() < 0.5
        self.count = self.choice([0, 1, 2, 5]) if self.grouped else 1
        self.axis = self.choice([0, 0, 1, -1, -2])
        self.op, self.wide = self.choice(OPS), self.random() < 0.7

    def lengths(self):
        return self.choices([0, 1, 2, 4], k=SIZE)

    def tensors(self, op=None, least_ndim=2, lengths=None):
        """[tensor][rank]. `lengths[rank]` replaces the length along the axis."""
        # Mostly leave out the types that send a whole group to the NumPy kernels.
        rare = self.random() < 0.25
        dtypes = [d for d in reference.dtypes_for(op) if rare or d.char not in "gG"]
        least_ndim -= least_ndim and self.axis in (0, -1)
        tensors = []
        for dtype in self.choices(dtypes, k=self.count):
            ndim, seed = self.randint(least_ndim, 3), self.getrandbits(32)
            shape = self.choices([0, 1, 2, 3, 5, 11], [1, 3, 4, 4, 4, 4], k=ndim)
            tensors.append([])
            for rank in range(SIZE):
                if lengths:
                    shape[self.axis] = lengths[rank]
                tensors[-1].append(random_array([seed, rank], shape, dtype))
        return tensors


def own(tensors):
    return [x[RANK] for x in tensors]


def allreduce(draw):
    tensors = draw.tensors(draw.op, least_ndim=0)
    expected = [reference.allreduce(x, draw.op, draw.wide) for x in tensors]
    return Case(own(tensors), expected, {"op": draw.op, "wide": draw.wide})


def reduce_scatter(draw):
    sizes = draw.choice([None, draw.lengths()])
    tensors = draw.tensors(draw.op, lengths=sizes and [sum(sizes)] * SIZE)
    options = {"axis": draw.axis, "op": draw.op, "wide": draw.wide}
    expected = [reference.reduce_scatter(x, RANK, **options, sizes=sizes) for x in tensors]
    return Case(own(tensors), expected, options | {"sizes": sizes or "balanced"})


def all_gather(draw):
    tensors = draw.tensors(lengths=draw.choice([None, draw.lengths()]))
    return Case(own(tensors), [np.concatenate(x, draw.axis) for x in tensors], {"axis": draw.axis})


def broadcast(draw):
    tensors, root = draw.tensors(least_ndim=0), draw.randrange(SIZE)
    return Case(
        own(tensors), [x[root] for x in tensors], {"root": root}, draw.grouped or root == RANK
    )


def all_to_all(draw):
    sizes = draw.choice([[draw.lengths() for _ in range(SIZE)], [draw.lengths()] * SIZE])
    (xs,) = draw.tensors(lengths=list(map(sum, sizes)))
    parts = [np.split(x, np.cumsum(s)[:-1], draw.axis)[RANK] for x, s in zip(xs, sizes)]
    options = {"axis": draw.axis, "sizes": sizes[RANK]}
    return Case([xs[RANK]], [np.concatenate(parts, draw.axis)], options)


def transpose(draw):
    sizes, joined = draw.lengths(), draw.lengths()
    dtype, seed = draw.choice(reference.dtypes_for(None)), draw.getrandbits(32)
    axis, concat_axis = draw.sample(range(3), 2)
    shapes = [[{axis: sum(sizes), concat_axis: n}.get(at, 3) for at in range(3)] for n in joined]
    xs = [random_array([seed, rank], shape, dtype) for rank, shape in enumerate(shapes)]
    parts = [np.split(x, np.cumsum(sizes)[:-1], axis)[RANK] for x in xs]
    options = {"axis": axis, "concat_axis": concat_axis, "sizes": sizes}
    return Case([xs[RANK]], [np.concatenate(parts, concat_axis)], options)


def on_the_root(case, draw):
    root = draw.randrange(SIZE)
    expected = case.expected if root == RANK else []
    return Case(case.inputs, expected, case.options | {"root": root})


def reduce(draw):
    return on_the_root(allreduce(draw), draw)


def gather(draw):
    return on_the_root(all_gather(draw), draw)


def scatter(draw):
    sizes, root = draw.choice([None, draw.lengths()]), draw.randrange(SIZE)
    (xs,) = draw.tensors(lengths=sizes and [sum(sizes)] * SIZE)
    parts = np.array_split(xs[root], np.cumsum(sizes)[:-1] if sizes else SIZE, draw.axis)
    options = {"axis": draw.axis, "sizes": sizes or "balanced", "root": root}
    return Case([xs[RANK]], [parts[RANK]], options, root == RANK)


def scan(draw):
    op = "sum" if draw.op == "average" else draw.op
    exclusive = op == "sum" and draw.random() < 0.7
    (xs,) = draw.tensors(op, least_ndim=0)
    terms = xs[: RANK + (not exclusive)] or [np.zeros_like(xs[0])]
    options = {"op": op, "wide": draw.wide}
    expected = reference.reduce_in_order(terms, **options)
    return Case([xs[RANK]], [expected], options | {"exclusive": exclusive})


def spelled(x, layouts, local):
    """An equal array or tensor."""
    kind, torch = local.random(), sys.modules.get("torch")
    if x.dtype in (reference.BFLOAT16, *reference.ONLY_MOVED):
        return local.choice(layouts)(x)
    if kind < 0.2 and torch and x.dtype.char not in "gGHIQL":
        return torch.from_numpy(local.choice(LAYOUTS[:3][: len(layouts)])(x))
    swaps = kind > 0.8 and len(layouts) > 1 and x.dtype.char not in "gG"
    return local.choice(layouts)(x.astype(x.dtype.newbyteorder()) if swaps else x)


def as_native(x):
    x = np.asarray(x)
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())


def check(function, case, container, spelling, ring):
    local = random.Random(spelling)
    plain = local.random() < 0.5
    layouts, writable = (LAYOUTS[:1],) * 2 if plain else (LAYOUTS, WRITABLE_LAYOUTS)
    same_shapes = all(x.shape == want.shape for x, want in zip(case.inputs, case.expected))
    mode = local.choice(["new", "out", "in place"][: 2 + same_shapes])
    mode = mode if case.expected else "new"
    xs = [spelled(x, writable if mode == "in place" else layouts, local) for x in case.inputs]
    options = case.options | {"comm": ring}
    if mode != "new":
        zeros = (spelled(np.zeros_like(want), writable, local) for want in case.expected)
        options["out"] = container(xs if mode == "in place" else list(zeros))
    given = container(xs) if case.needs_input or local.random() < 0.5 else None
    if local.random() < 0.3:
        results = rc.submit(function, given, **options).result(local.choice([None, 60]))
    else:
        results = function(given, **options)

    assert results is options.get("out", results)
    if container is only:
        results = [] if results is None else [results]
    elif container is nested:
        results = [*results["first"], *(each[0] for each in results["rest"][0].values())]
    elif container is keyed:
        results = [results[f"key {index}"] for index in range(len(xs))]
    for result, want in zip(results, case.expected, strict=True):
        assert_same_bits(as_native(result), want)
    for x, before in zip(xs if mode != "in place" else (), case.inputs):
        assert_same_bits(as_native(x), before)


def only(xs):
    return xs[0]


def nested(xs):
    return {"first": tuple(xs[:1]), "rest": ({index: [x] for index, x in enumerate(xs[1:])},)}


def keyed(xs):
    """In an order that differs from rank to rank."""
    return {f"key {index}": x for index, x in list(enumerate(xs))[:: -1 if RANK % 2 else 1]}


CASES = [allreduce, reduce_scatter, all_gather, broadcast, all_to_all]
CASES += [transpose, reduce, gather, scatter, scan]


@pytest.mark.parametrize("make", CASES)
def test_against_numpy(any_path, make, request):
    name = "all_to_all" if make is transpose else make.__name__
    for seed in SEEDS:
        draw = Draw(f"{request.node.name} {SIZE} {seed}", can_group=hasattr(rc, f"grouped_{name}"))
        case = make(draw)
        function = getattr(rc, "grouped_" * draw.grouped + name)
        container = draw.choice([list, tuple, keyed, nested]) if draw.grouped else only
        for spelling in (0, 0, 1, 1):
            check(function, case, container, f"{seed} {spelling} {RANK}", any_path)


def test_adasum_against_its_definition(ring, request):
    for seed in SEEDS:
        draw = Draw(f"{request.node.name} {SIZE} {seed}")
        tensors = draw.tensors("adasum")
        xs = own(tensors)
        results = rc.grouped_allreduce(xs, op="adasum", comm=ring)
        options = {"op": "adasum", "sizes": "balanced", "comm": ring}
        chunks = rc.grouped_reduce_scatter(xs, draw.axis, **options)
        for x, result, chunk in zip(tensors, results, chunks):
            want = reference.adasum(x)
            error = {2: 2e-2, 4: 1e-5}.get(result.real.itemsize, 1e-11)
            close = {"rtol": error, "atol": error}
            np.testing.assert_allclose(result.astype(want.dtype), want, **close)
            part = np.array_split(want, SIZE, draw.axis)[RANK]
            np.testing.assert_allclose(chunk.astype(want.dtype), part, **close)
            everyones = rc.all_gather(np.frombuffer(result.tobytes(), np.uint8)[None])
            assert (everyones == everyones[0]).all()
        case = Case(xs, [rc.allreduce(x, op="adasum") for x in xs], {"op": "adasum"})
        check(rc.grouped_allreduce, case, list, f"{seed} {RANK}", ring)
