"""Random valid calls on plain mpi4py and on the drop-in, with other traffic in flight.

All ranks draw the same call. How it is spelled is each rank's own choice.
"""

import array
import copy
import ctypes
import pickle
import random
from contextlib import contextmanager
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from mpi4py import MPI

from ringcoll.mpi4py import wrap
from ringcoll.mpi4py._collectives import METHODS
from ringcoll.mpi4py._originals import by_mpi

world = MPI.COMM_WORLD
RANK, SIZE = world.rank, world.size
CALLS = 120 if SIZE < 5 else 40  # of each method
OPS = {
    "SUM": "bhilqBHILQfdFD",
    "PROD": "ilqLfdD",
    "MIN": "bhilqfd",
    "MAX": "bhilqBIfd",
    "BAND": "bHil",
    "BOR": "Bi",
    "BXOR": "hQ",
    "LAND": "?i",
    "LOR": "?l",
    "LXOR": "?",
}


class Subclass(np.ndarray):
    pass


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


def add_bytes(terms, totals, datatype):
    np.frombuffer(totals, "B")[:] += np.frombuffer(terms, "B")


@pytest.fixture(scope="module")
def made():
    """A derived twin of each datatype, and an op."""
    made = {code: MPI.Datatype.fromcode(code).Dup() for code in "?bhilqBHILQfdFD"}
    made["op"] = MPI.Op.Create(add_bytes, commute=True)
    yield made
    for each in made.values():
        each.Free()


@pytest.fixture
def comm(needs):
    needs(2)  # alone, MPICH's own Alltoall hangs beside a wildcard receive
    comm = wrap(world).Dup()
    yield comm
    comm.Free()


@contextmanager
def traffic(comm, length):
    """The wildcard would take any message that ringcoll sent on the communicator."""
    own, arrived, total = np.full(length, RANK), np.empty(length, int), np.empty(length, int)
    requests = [comm.Irecv(arrived), comm.Iallreduce(own, total)]
    yield
    comm.Send(own, (RANK + 1) % SIZE)
    requests.append(comm.Ibarrier())
    MPI.Request.Waitall(requests)
    assert (arrived == (RANK - 1) % SIZE).all() and (total == sum(range(SIZE))).all()


class Spelling(random.Random):
    """One rank's buffers for one call. `memory` has every byte of them."""

    def __init__(self, seed, code, derived, in_place):
        super().__init__(f"{seed} {RANK}")
        self.code, self.derived, self.in_place = code, derived, in_place
        self.memory, self.is_for_mpi = [], False

    def buffer(self, length, is_written):
        """And whether mpi4py can tell its datatype."""
        generator = np.random.default_rng(self.getrandbits(32))
        flat = generator.integers(0, 2 if self.code == "?" else 4, length).astype(self.code)
        self.memory.append(flat)
        ways = ["flat"] * 4 + ["rows", "columns", "subclass", "bytes", "view", "dlpack"]
        ways += ["array", "ctypes"] * (self.code in "hilfd" and length > 0)
        way = self.choice([*ways, *["read-only"] * (not is_written)])
        if way in ("rows", "columns") and length % 2 == 0:
            return flat.reshape(2, -1) if way == "rows" else flat.reshape(2, -1).T, True
        if way == "array":
            self.memory[-1] = np.frombuffer(inner := array.array(self.code, flat), self.code)
            return inner, True
        if way == "ctypes":
            return (np.ctypeslib.as_ctypes_type(flat.dtype) * length).from_buffer(
                flat
            ), self.code != "l"
        if way == "dlpack":
            exporter = OnlyDLPack(flat)
            if is_old := self.random() < 0.2:
                exporter.__dlpack__ = lambda stream=None: flat.__dlpack__()
            is_old |= np.lib.NumpyVersion(np.__version__) < "2.1.0"
            self.is_for_mpi |= is_old and (is_written or not self.in_place)
            return exporter, self.code in "fd"
        if way == "bytes":
            return flat.view(np.uint8).data, False
        others = {"subclass": flat.view(Subclass), "view": flat.data}
        return others.get(way, flat.data.toreadonly() if way == "read-only" else flat), True

    def spec(self, buffer, is_typed, counts, starts):
        """Either of the last two may be None."""
        if self.derived:
            datatype, self.is_for_mpi = self.derived[self.code], True
        elif is_typed and self.random() < 0.5:
            datatype = None
        else:
            datatype = self.choice([self.code, MPI.Datatype.fromcode(self.code)])
        if starts is not None and datatype is not None and self.random() < 0.5:
            items = [counts, starts]
        else:
            items = [(counts, starts)] if starts is not None else [counts][: counts is not None]
        items += [datatype][: datatype is not None]
        return self.choice([list, tuple])([buffer, *items]) if items else buffer

    def blocks(self, count, blocks, is_written):
        before, after = self.choice([0, 0, 0, 3]), self.choice([0, 0, 0, 2])
        buffer, is_typed = self.buffer(before + count * blocks + after, is_written)
        self.start = before
        count = count if after or self.random() < 0.3 else None
        return self.spec(buffer, is_typed, count, before or None)

    def vector(self, counts, is_written):
        order, gap = list(range(SIZE)), self.choice([0, 0, 0, 1, 5])
        if self.random() < 0.25:
            self.shuffle(order)
        ends = list(accumulate(counts[rank] + gap for rank in order))
        starts = [ends[order.index(rank)] - counts[rank] - gap for rank in range(SIZE)]
        buffer, is_typed = self.buffer(ends[-1], is_written)
        if len(set(counts)) == 1 and order == sorted(order) and self.random() < 0.7:
            if not gap:
                return self.spec(buffer, is_typed, self.choice([None, counts[0]]), None)
            return self.spec(buffer, is_typed, np.int32(counts[0]), counts[0] + gap)
        if not gap and order == sorted(order) and self.random() < 0.7:
            return self.spec(buffer, is_typed, self.choice([list, np.array])(counts), None)
        as_given = [self.choice([list, tuple, np.int32])(each) for each in (counts, starts)]
        return self.spec(buffer, is_typed, *as_given)


def draw_call(name, seed, made):
    """The arguments, their spelling, and what of the buffers MPI leaves undefined."""
    draw, own = random.Random(seed), random.Random(f"{RANK} {seed}")
    op = draw.choice(list(OPS))
    code, reduces, in_place = draw.choice(OPS[op]), "educe" in name, draw.random() < 0.3
    lengths = [0, 1, 2, 3, 8, 50] if draw.random() < 0.9 else [30_000]
    count, counts = draw.choice(lengths), draw.choices(lengths, k=SIZE)
    counts = draw.choice([counts, counts, [count] * SIZE])
    is_unusual = draw.random() < 0.15
    is_derived = is_unusual and (draw if reduces else own).random() < 0.5
    spell = Spelling(seed, code, made if is_derived else None, in_place)
    spell.is_for_mpi = reduces and (is_unusual or (op[0] == "L" and code != "?"))
    options = {"op": made["op"] if is_unusual else getattr(MPI, op)} if reduces else {}
    if reduces and op == "SUM" and not is_unusual and own.random() < 0.5:
        options = {}
    matrix = [draw.choices(lengths, k=SIZE) for _ in range(SIZE)]
    if in_place or draw.random() < 0.2:
        matrix = [[matrix[min(i, j)][max(i, j)] for j in range(SIZE)] for i in range(SIZE)]
    shapes = {
        "Allreduce": [(count, 1), (count, 1)],
        "Reduce_scatter_block": [(count, SIZE), (count, SIZE if in_place else 1)],
        "Reduce_scatter": [(sum(counts), 1), (sum(counts) if in_place else counts[RANK], 1)],
        "Allgather": [(count, 1), (count, SIZE)],
        "Allgatherv": [(counts[RANK], 1), counts],
        "Alltoall": [(count, SIZE), (count, SIZE)],
        "Alltoallv": [matrix[RANK], [row[RANK] for row in matrix]],
    }[name]
    send, receive = (
        spell.vector(shape, side) if type(shape) is list else spell.blocks(*shape, side)
        for side, shape in enumerate(shapes)
    )
    if name == "Reduce_scatter" and (in_place or draw.random() < 0.6):
        options["recvcounts"] = own.choice([list, tuple, np.array])(counts)
    undefined = slice(0)
    if in_place and "scatter" in name:
        kept = count if name.endswith("block") else counts[RANK]
        undefined = slice(spell.start + kept, spell.start + np.prod(shapes[1]))
    same_place = own.choice([MPI.IN_PLACE, MPI.IN_PLACE, None, [MPI.IN_PLACE, 0, MPI.BYTE]])
    if name == "Reduce_scatter_block":  # where the list means something else
        same_place = own.choice([MPI.IN_PLACE, None])
    arguments = {"sendbuf": same_place if in_place else send, "recvbuf": receive}
    positional = [arguments.pop(key) for key in list(arguments)[: own.choice([0, 1, 2, 2, 2])]]
    return positional, arguments | options, spell, undefined


@pytest.mark.parametrize("name", [str(name) for name in METHODS if name != "Barrier"])
def test_every_byte_of_every_buffer(name, comm, made, monkeypatch):
    getattr(comm, name)  # so that C keeps mpi4py's own method
    by_plain, left = by_mpi[name], []
    monkeypatch.setitem(by_mpi, name, lambda *a, **k: left.append(by_plain(*a, **k)))
    in_python = METHODS[name].in_python()
    ways = [by_plain, getattr(type(comm), name), in_python]
    for number in range(CALLS):
        seed, memories = f"{name} {number}", []
        with traffic(comm, 50_000 if number % 20 == 0 else 3):
            # In the last, the ranks take different ways in.
            for way in [*ways, ways[1 + RANK % 2]]:
                positional, named, spell, undefined = draw_call(name, seed, made)
                left.clear()
                assert way(comm, *positional, **named) is None
                spell.memory[-1][undefined] = 0
                memories.append([each.tobytes() for each in spell.memory])
                went_to_mpi = bool(left) if way is in_python else None
                if len(memories) == 3:
                    is_for_mpi = world.allreduce(spell.is_for_mpi or SIZE == 1, MPI.LOR)
                    assert went_to_mpi == is_for_mpi, (seed, positional, named)
        assert memories == memories[:1] * 4, (seed, positional, named)


def described(value):
    """Whatever a program could tell two results apart by."""
    if type(value) is np.ndarray:
        flags = value.flags.c_contiguous, value.flags.f_contiguous, value.flags.writeable
        return value.dtype, value.dtype.metadata, value.shape, flags, repr(value.tolist())
    if type(value) in (list, tuple):
        return type(value), list(map(described, value))
    return type(value), repr(value)


def draw_array(draw, own, shape):
    code = draw.choice("?bilQefdgD")
    x = np.array(own.choices(range(1, 3), k=int(np.prod(shape))), code).reshape(shape)
    layouts = [
        lambda: x,
        lambda: x,
        lambda: x.copy("F"),
        lambda: np.repeat(x, 2, -1)[..., ::2] if x.ndim else x,
        lambda: np.moveaxis(np.moveaxis(x, 0, -1).copy(), -1, 0) if x.ndim else x,
        lambda: x.astype(x.dtype.newbyteorder()) if code != "g" else x,
        lambda: x.real.astype("f"),
        lambda: np.frombuffer(x.tobytes(), x.dtype).reshape(shape),
        lambda: x.view(Subclass),
    ]
    return (own if draw.random() < 0.3 else draw).choice(layouts)()


def draw_number(draw, own):
    kinds = [bool, int, float, np.float32, np.float64, np.int64, np.bool_, Fraction]
    kind = (own if draw.random() < 0.3 else draw).choice(kinds[: draw.choice([7, 7, 8])])
    if kind is int and own.random() < 0.1:
        return own.choice([2**62, -(2**63), 2**70])
    return kind(own.choice([0, 1, 2, -3]))


def draw_term(draw, own):
    shape = draw.choice([(), (1,), (5,), (0,), (3, 2), (2, 3, 4), (20_000,)])
    kind = draw.choice(["array"] * 3 + ["number"] * 3 + ["order", "zero", "broadcast", "other"])
    if kind == "array":
        return draw_array(draw, own, shape), draw.choice([MPI.SUM, MPI.PROD])
    if kind == "number":
        ops = [MPI.SUM, MPI.PROD, MPI.MIN, MPI.MAX, MPI.LAND, MPI.LOR, MPI.LXOR]
        op, number = draw.choice(ops), draw_number(draw, own)
        # A huge int beside a float or one of NumPy's ints would round or raise.
        is_mixed = len(set(world.allgather(type(number)))) > 1
        return 1 if is_mixed and type(number) is int else number, op
    if kind == "order":
        return own.choice([0.0, -0.0, np.nan, 1.0]), draw.choice([MPI.MIN, MPI.MAX])
    if kind == "zero":
        return own.choice([0, np.full(shape, 1.5)]), MPI.SUM
    if kind == "broadcast":
        return np.ones(own.choice([(1,), (3,), (2, 1)])), MPI.SUM
    others = [
        ([RANK], MPI.SUM),
        (str(RANK), MPI.SUM),
        ({RANK}, MPI.BOR),
        (RANK - 2, draw.choice([MPI.BAND, MPI.BOR, MPI.BXOR])),
        (RANK > 0, draw.choice([MPI.BAND, MPI.BOR, MPI.BXOR])),
        (np.arange(4, dtype="h") << RANK, MPI.BXOR),
        (1j + RANK, draw.choice([MPI.SUM, MPI.PROD])),
        ((own.randrange(3), RANK), MPI.MAXLOC),
        (np.array([RANK]), MPI.MAX),
        (RANK, lambda a, b: (a, b)),
    ]
    return draw.choice(others)


def draw_item(draw, own):
    kind = (own if draw.random() < 0.2 else draw).choice(["array", "ragged", "number", "other"])
    draw = random.Random(draw.random())  # whatever the kind, it stays the same on all ranks
    if kind == "number":
        return draw_number(draw, own)
    if kind == "other":
        return own.choice([None, "text", {"rank": RANK}, [1, 2.0], np.array(["a"]), 1j])
    first = own.choice([0, 1, 4]) if kind == "ragged" else 3
    return draw_array(draw, own, draw.choice([(), (first,), (first, 2), (2, first)]))


@pytest.mark.parametrize("name", ["allreduce", "allgather", "alltoall"])
def test_objects_come_back_as_from_mpi4py(name, comm):
    for number in range(3 * CALLS):
        draw, own = random.Random(f"{name} {number}"), random.Random(f"{name} {number} {RANK}")
        if name == "allreduce":
            arguments = draw_term(draw, own)
        elif name == "allgather":
            arguments = [draw_item(draw, own)]
        else:
            arguments = [[draw_item(copy.copy(draw), own) for _ in range(SIZE)]]
        before = pickle.dumps(arguments[0])
        with traffic(comm, 3):
            ours = getattr(comm, name)(*arguments)
            comm.barrier() if RANK % 2 else comm.Barrier()
        theirs = getattr(world, name)(*arguments)
        assert described(ours) == described(theirs), (number, arguments)
        assert pickle.dumps(arguments[0]) == before
        if type(given := arguments[0]) is np.ndarray:
            results = ours if type(ours) is list else [ours]
            assert not any(
                np.may_share_memory(each, given) for each in results if type(each) is np.ndarray
            )


def test_a_buffer_at_a_bare_address_goes_to_mpi(comm):
    x, total = np.arange(6.0), (ctypes.c_double * 6)()
    first = MPI.buffer.fromaddress(x.ctypes.data, 48) if RANK else x[:1]
    comm.Allreduce([first, 6, MPI.DOUBLE], total)
    assert list(total) == list(SIZE * x)
