"""What a wrapped communicator is, and what it does with invalid calls."""

import gc
import logging
import operator
import os
import pickle
import sys
import time
import weakref

import numpy as np
import pytest
from docstrings import check_docstring
from mpi4py import MPI
from mpi4py.util import pkl5

import ringcoll as rc
from ringcoll._extension import native
from ringcoll._settings import Settings
from ringcoll.mpi4py import wrap

world = MPI.COMM_WORLD
RANK, SIZE = world.rank, world.size
NEXT = [(RANK + 1) % SIZE]
DERIVED = {
    "Dup": lambda comm: comm.Dup(),
    "Clone": lambda comm: comm.Clone(),
    "Idup": lambda comm: ((pair := comm.Idup())[1].Wait(), pair[0])[1],
    "Split": lambda comm: comm.Split(key=-RANK),
    "Split_type": lambda comm: comm.Split_type(MPI.COMM_TYPE_SHARED),
    "Create": lambda comm: comm.Create(comm.group),
    "Create_group": lambda comm: comm.Create_group(comm.group),
    "Create_cart": lambda comm: comm.Create_cart([SIZE, 1]),
    "Sub": lambda comm: comm.Create_cart([SIZE, 1]).Sub([True, False]),
    "Dup of a grid": lambda comm: comm.Create_cart([SIZE]).Dup(),
    "Split of a grid": lambda comm: comm.Create_cart([SIZE]).Split(),
    "Create_graph": lambda comm: comm.Create_graph(range(1, SIZE + 1), range(SIZE)),
    "Create_dist_graph": lambda comm: comm.Create_dist_graph([RANK], [1], NEXT),
    "adjacent": lambda comm: comm.Create_dist_graph_adjacent([(RANK - 1) % SIZE], NEXT),
}


@pytest.fixture
def comm(needs):
    needs(2)
    comm = wrap(world).Dup()
    yield comm
    comm.Free()


def test_its_docstring(needs):
    needs(2, 2)
    check_docstring(wrap)


@pytest.mark.parametrize("way", DERIVED)
def test_a_derived_communicator_keeps_its_kind_and_is_carried(way):
    if way == "Create_dist_graph" and "MPIR_CVAR_NUM_CLIQUES" in os.environ:
        pytest.skip("on pretend hosts, MPICH's own call hangs")
    plain, ours = DERIVED[way](world), DERIVED[way](wrap(world))
    kinds = MPI.Intracomm, MPI.Topocomm, MPI.Cartcomm, MPI.Graphcomm, MPI.Distgraphcomm
    assert [isinstance(ours, kind) for kind in kinds] == [isinstance(plain, k) for k in kinds]
    assert repr(type(ours)) == repr(type(plain))
    assert ours.allreduce(1) == rc.allreduce(1, comm=ours) == plain.size
    assert rc.stats(ours).calls == 1 + (plain.size > 1)
    plain.Free()
    ours.Free()
    with pytest.raises(MPI.Exception):
        ours.Barrier()


def test_what_it_takes(needs):
    needs(2)
    comm = wrap(world)
    assert wrap(comm) is comm and comm == world and isinstance(wrap(MPI.Comm(world)), type(comm))
    assert comm.Split(MPI.UNDEFINED) == wrap(MPI.COMM_NULL) == MPI.COMM_NULL
    assert type(again := pickle.loads(pickle.dumps(comm))) is type(comm) and again == world
    with pytest.raises(TypeError, match="takes an mpi4py communicator, not None"):
        wrap(None)
    half = comm.Split(RANK > 0)
    between = half.Create_intercomm(0, comm, 0 if RANK else 1)
    assert wrap(between) is between and between.allreduce(1) == (1 if RANK else SIZE - 1)
    between.Free()
    half.Free()


def test_a_programs_own_subclass_keeps_its_methods(comm):
    own = pkl5.Intracomm(comm)
    own.colour = "red"
    both = wrap(own)
    assert (both.colour, both.allgather(RANK)) == ("red", list(range(SIZE)))
    assert type(both).send is pkl5.Comm.send
    before = rc.stats(comm).calls
    both.Barrier()
    assert rc.stats(comm).calls == before + 1


@pytest.mark.parametrize("base", [MPI.Comm, MPI.Intracomm, MPI.Cartcomm])
def test_a_subclass_of_any_kind_can_be_wrapped(comm, base):
    own = type("Own", (base,), {})
    grid = comm.Create_cart([SIZE])
    twin = wrap(own(grid)).Dup()
    assert isinstance(twin, own) and twin.allreduce(1) == SIZE and rc.stats(twin).calls == 1
    twin.Free()
    grid.Free()


@pytest.mark.parametrize("has_ring", [False, True])
@pytest.mark.parametrize("ending", ["Free", "free"])
def test_a_call_in_an_attributes_callback_leaves_no_ring(comm, has_ring, ending):
    twin, x = comm.Dup(), np.ones(1)
    key = MPI.Comm.Create_keyval(delete_fn=lambda *_: twin.Allreduce(MPI.IN_PLACE, x))
    twin.Set_attr(key, None)
    handle = twin.handle
    if has_ring:
        twin.Barrier()
    getattr(twin, ending)()
    MPI.Comm.Free_keyval(key)
    assert x == SIZE and not twin and handle not in rc._ring._attachments


def test_a_communicator_gets_no_ring_until_a_call_is_carried(comm):
    assert comm.bcast(RANK) == 0 and comm.scan(1) == RANK + 1
    comm.Ibarrier().Wait()
    assert comm.handle not in rc._ring._attachments


def test_in_place_in_a_list_has_only_the_first_block_as_recvbuf(comm):
    for _ in range(2):
        x = np.arange(2.0 * SIZE * SIZE)
        comm.Reduce_scatter_block([MPI.IN_PLACE, MPI.DOUBLE], x[: 2 * SIZE])
        assert (x[: 2 * SIZE] == SIZE * (np.arange(2 * SIZE) + 2 * SIZE * RANK)).all()


def test_a_call_that_goes_to_mpi_keeps_no_array(comm):
    kept = weakref.ref(x := np.ones(1))
    gc.disable()
    try:
        comm.Allreduce(MPI.IN_PLACE, [MPI.buffer(x), "d"])
        del x
        assert kept() is None
    finally:
        gc.enable()


def test_a_root_may_run_ahead(comm):
    comm.Barrier()
    x, y = np.full(1, RANK), np.full(1, RANK)
    if RANK == 1:
        comm.Recv(y, 0)
    comm.Bcast(x)
    if RANK == 0:
        comm.Send(y, 1)
    assert x == 0


@pytest.mark.parametrize("code", "fdgD")
def test_sums_have_ringcolls_bits(comm, code):
    x = np.random.default_rng(RANK).normal(size=300 * SIZE).astype(code)
    comm.Allreduce(x, total := np.empty_like(x))
    comm.Reduce_scatter_block(x, part := np.empty(300, code))
    assert (total == rc.allreduce(x)).all() and (comm.allreduce(x) == total).all()
    assert (part == rc.reduce_scatter(x)).all()
    assert [comm.allreduce(each) for each in x[:20]] == list(map(rc.allreduce, x[:20]))


@pytest.mark.skipif(not native, reason="needs the C extension")
def test_usual_calls_run_no_python_of_the_drop_in(comm):
    x, counts, seen = np.ones(SIZE), [1] * SIZE, set()
    y, pair = np.ones(2 * SIZE), MPI.DOUBLE.Create_contiguous(1).Commit()
    comm.Barrier()
    sys.setprofile(lambda frame, *_: seen.add(frame.f_globals["__name__"]))
    comm.Allreduce(MPI.IN_PLACE, [x, "d"], op=MPI.MAX)
    comm.Reduce_scatter(x, y[:1])
    comm.Allgatherv([x, 1, MPI.DOUBLE], [y, 1, 2, MPI.DOUBLE])
    comm.Alltoallv([x, counts], recvbuf=[y, (counts, range(SIZE)), pair if RANK else "d"])
    sys.setprofile(None)
    pair.Free()
    assert not [name for name in seen if name.startswith("ringcoll.mpi4py")]


def ones(count, code="d"):
    return np.ones(count, code)


ODD = RANK == 1
DISAGREEMENTS = {
    r"rank 1 passed shape \(3,\) to Allreduce": lambda c, y: c.Allreduce(
        ones(2 + ODD), y[: 2 + ODD]
    ),
    "rank 1 passed op=Max to Allreduce": lambda c, y: c.Allreduce(
        ones(len(y)), y, MPI.MAX if ODD else MPI.SUM
    ),
    "rank 1 passed dtype int64": lambda c, y: c.Allreduce(MPI.IN_PLACE, [y, "l" if ODD else "d"]),
    "rank 1 called Barrier": lambda c, y: c.Barrier() if ODD else c.Allreduce(MPI.IN_PLACE, y),
    "rank 1 called allreduce": lambda c, y: c.allreduce([]) if ODD else c.allgather(1),
    "rank 1 called barrier": lambda c, y: rc.barrier(c) if ODD else c.Barrier(),
    "rank 1 sends 16 bytes where 8 are": lambda c, y: c.Allgather(ones(1 + ODD), y[:SIZE]),
    "rank 1 called Alltoallv": lambda c, y: (c.Alltoallv if ODD else c.Alltoall)(ones(len(y)), y),
    "rank 1 passed op=Min to allreduce": lambda c, y: c.allreduce(1, MPI.MIN if ODD else MPI.SUM),
    r"broadcast.*rank 1 passed shape \(3,\)": lambda c, y: c.allreduce(ones(2 + ODD)),
    "rank 1 passed a list to allreduce": lambda c, y: c.allreduce([1] if ODD else 1),
}


@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_ranks_that_disagree_are_named_and_nothing_is_written(comm, message):
    y = np.full(2 * SIZE, 7.0)
    for _ in range(2):  # a communicator's first call takes the way in Python
        with pytest.raises(rc.MismatchError, match=message) as caught:
            DISAGREEMENTS[message](comm, y)
        assert caught.value.ranks == [1] and (y == 7).all()
        assert comm.allreduce(1) == SIZE


def test_one_op_may_be_spelled_in_two_ways(comm):
    assert comm.allreduce(1, operator.add if ODD else MPI.SUM) == SIZE


def test_an_op_that_raises_does_so_on_all_ranks(comm):
    with pytest.raises(rc.RingError, match="op of allreduce raised ZeroDivisionError"):
        comm.allreduce(0, lambda a, b: a / b)


MISTAKES = {
    "not contiguous": (BufferError, "Allreduce", lambda x: (ones(2 * SIZE)[::2], x)),
    "not writable": (BufferError, "Allreduce", lambda x: (x, [x.tobytes(), "d"])),
    "count of sendbuf is 1": (ValueError, "Allreduce", lambda x: (x[:1], x)),
    "sendbuf holds float32": (ValueError, "Allreduce", lambda x: (ones(SIZE, "f"), x)),
    "op must be": (TypeError, "Allreduce", lambda x: (ones(SIZE), x, max)),
    "recvbuf": (TypeError, "Allreduce", lambda x: (x,)),
    "bytes-like": (TypeError, "Allreduce", lambda x: (1.5, x)),
    "2 to 4 items": (ValueError, "Allreduce", lambda x: ([x], x)),
    "cannot map": (KeyError, "Allreduce", lambda x: (ones(SIZE, ">f8").astype("U3"), x)),
    "equal blocks": (ValueError, "Alltoall", lambda x: (ones(SIZE + 1), x)),
    "1 counts for": (ValueError, "Alltoallv", lambda x: ([ones(SIZE), [1]], x)),
    "count -1": (ValueError, "Alltoall", lambda x: (ones(SIZE), [x, -1])),
    "1 objects for": (ValueError, "alltoall", lambda x: ([1],)),
    "pickle": (TypeError, "allgather", lambda x: (sys,)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_one_ranks_mistake_has_mpi4pys_type_there_and_reaches_the_others(comm, message):
    kind, name, spoil = MISTAKES[message]
    x = np.full(SIZE, 7.0)
    sound = (ones(SIZE), x)[: 2 - name.islower()]
    for _ in range(2):
        with pytest.raises(kind if ODD else rc.PeerError, match=message):
            getattr(comm, name)(*(spoil(x) if ODD else sound))
        assert (x == 7).all() and comm.allreduce(1) == SIZE
    with pytest.raises(kind):
        getattr(world, name)(*spoil(x))


@pytest.mark.parametrize("is_first_call", [False, True])
def test_a_late_rank_is_named_and_waited_for(comm, is_first_call, monkeypatch, caplog):
    monkeypatch.setattr(Settings.__new__, "__defaults__", (0.1, *Settings()[1:]))  # the timeout
    monkeypatch.setenv("RINGCOLL_WARN_AFTER", "0.1")
    assert Settings().timeout == 0.1
    if not is_first_call:
        comm.Barrier()
    warned = world.Dup()
    tell = logging.Handler()
    tell.emit = lambda record: RANK or warned.send(0, 1)
    logging.getLogger("ringcoll").addHandler(tell)
    try:
        if ODD:
            warned.recv(source=0)
            time.sleep(0.5)
        comm.Barrier()
    finally:
        logging.getLogger("ringcoll").removeHandler(tell)
    assert RANK or "made the call from C or on a communicator that is not wrapped" in caplog.text


def test_a_timeout_that_is_set_holds_and_a_reset_mends_the_ring(comm, monkeypatch):
    comm.Barrier()
    monkeypatch.setenv("RINGCOLL_TIMEOUT", "2")
    world.Barrier()
    rc.reset(comm)
    if not ODD:
        with pytest.raises(rc.RingTimeoutError, match=r"Barrier at .*test_wrap.*2 s: .*1"):
            comm.Barrier()
    monkeypatch.delenv("RINGCOLL_TIMEOUT")
    world.Barrier()
    rc.reset(comm)
    assert comm.allreduce(1) == SIZE
