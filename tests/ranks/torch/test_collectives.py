"""Each seeded program runs on a Gloo group and on a ringcoll group, and the results must agree."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

import ringcoll as rc

RANK, SIZE = rc.rank(), rc.size()
LAST = SIZE - 1
# Earlier Gloos have no AVG, and sum in reduce_scatter whatever the op, if they have it at all.
RECENT_GLOO = torch.__version__ >= "2.10"
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def data(*shape, dtype=torch.float32):
    return (torch.randn(shape) * 9).to(dtype)


def reductions(call):
    for op in ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"] + ["AVG"] * RECENT_GLOO:
        x = data(3, 2, dtype=torch.int32 if op[0] == "B" else torch.float64)
        call(dist.all_reduce, x, getattr(ReduceOp, op))
        yield x
    xs = [data(2, dtype=torch.complex64), data(0), data(), data(3, 4).T, data(2).requires_grad_()]
    for x in xs:
        call(dist.all_reduce, x)
    yield xs
    call(dist.all_reduce_coalesced, xs := [data(3), data(2, 2)])
    yield xs
    call(dist.reduce, x := data(5), LAST)
    yield x if RANK == LAST else None
    call(
        dist.all_reduce,
        x := torch.sparse_coo_tensor([[RANK, 5]], data(2, 3), (6, 3), check_invariants=True),
    )
    yield x.to_dense()


def gathers(call):
    call(dist.broadcast, x := data(2, 3), LAST)
    yield x
    call(dist.all_gather, xs := [data(2, 3) for _ in range(SIZE)], data(2, 3))
    yield xs
    call(dist.all_gather_into_tensor, x := data(SIZE * 2, 3), data(2, 3))
    yield x
    x = data(SIZE * 2)
    call(dist.all_gather_into_tensor, x, x[RANK * 2 : RANK * 2 + 2])
    yield x
    lists = [[data(2), data(3)] for _ in range(SIZE)]
    call(dist.all_gather_coalesced, lists, [data(2), data(3)])
    yield lists
    call(dist.gather, data(2), xs := [data(2) for _ in range(SIZE)] if RANK == 1 else None, 1)
    yield xs
    call(dist.barrier)


def scatters(call):
    call(dist.reduce_scatter_tensor, x := data(2, 3), data(SIZE * 2, 3))
    yield x
    if RECENT_GLOO:
        call(dist.reduce_scatter, x := data(2), [data(2) for _ in range(SIZE)], ReduceOp.MAX)
        yield x
    call(dist.scatter, x := data(2), [data(2) for _ in range(SIZE)] if RANK == 1 else None, 1)
    yield x
    call(dist.all_to_all_single, x := data(SIZE, 2), data(SIZE, 2))
    yield x
    rows = [RANK + other for other in range(SIZE)]
    call(dist.all_to_all_single, x := data(sum(rows), 2), data(sum(rows), 2), rows, rows)
    yield x


def on_both(gloo, program):
    results = []
    for group in (gloo, dist.group.WORLD):
        torch.manual_seed(RANK)
        results.append(list(program(group)))
    return results


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("program", [reductions, gathers, scatters])
def test_collectives_agree_with_gloo(gloo, program, async_op):
    def on(group):
        def call(collective, *args):
            handle = collective(*args, group=group, async_op=async_op)
            return handle and handle.wait()

        return program(call)

    assert_close(*on_both(gloo, on))


def test_objects_and_messages_agree_with_gloo(gloo):
    def program(group):
        dist.all_gather_object(objects := [None] * SIZE, "x" * RANK, group)
        yield objects
        dist.broadcast_object_list(objects := [RANK, {"a": RANK}], LAST, group)
        yield objects
        dist.gather_object(RANK, objects := None if RANK else [None] * SIZE, 0, group)
        yield objects
        dist.scatter_object_list(objects := [None], ["y" * n for n in range(SIZE)], 0, group)
        yield objects
        x, y, right, left = data(300, 200), data(300, 200), (RANK + 1) % SIZE, (RANK - 1) % SIZE
        steps = [dist.P2POp(dist.irecv, y, left, group), dist.P2POp(dist.isend, x, right, group)]
        for work in dist.batch_isend_irecv(steps):
            work.wait()
        yield y.tolist()
        if RANK == LAST:
            dist.send(data(), 0, group, tag=7)
            dist.send_object_list([{"b": 1}], 0, group)
        elif RANK == 0:
            yield dist.recv(x := data(), group=group, tag=7), x.item()
            dist.recv_object_list(objects := [None], LAST, group)
            yield objects

    theirs, ours = on_both(gloo, program)
    assert ours == theirs


def test_what_gloo_lacks():
    outs = [torch.zeros(rank + 1) for rank in range(SIZE)]
    dist.all_gather(outs, torch.full((RANK + 1,), float(RANK)))
    assert [out.tolist() for out in outs] == [[rank] * (rank + 1) for rank in range(SIZE)]
    dist.all_to_all(outs, [torch.full((RANK + 1,), 10.0 * RANK + n) for n in range(SIZE)])
    assert [out[-1] for out in outs] == [10 * rank + RANK for rank in range(SIZE)]
    dist.all_reduce(x := torch.ones(2), dist._make_nccl_premul_sum(0.5))
    assert x.tolist() == [SIZE / 2] * 2
    for op, expected in ((ReduceOp.MAX, LAST), (ReduceOp.AVG, LAST / 2)):
        dist.reduce_scatter(x, [torch.full((2,), 10.0 * n + RANK) for n in range(SIZE)], op)
        assert x.tolist() == [10 * RANK + expected] * 2


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="a later torch has it")
def test_gathering_into_one_tensor():
    whole = torch.zeros(2, SIZE).T
    dist.gather_single(torch.full((2,), 1.0 + RANK), whole if RANK == 1 else None, 1)
    assert whole.tolist() == [[(1 + rank) * (RANK == 1)] * 2 for rank in range(SIZE)]


def test_coalescing():
    wholes, parts = [torch.zeros(SIZE), torch.zeros(2 * SIZE)], [torch.ones(1), torch.ones(2)]
    for collective, outs, xs in (
        (dist.all_gather_into_tensor, wholes, parts),
        (dist.reduce_scatter_tensor, parts, wholes),
    ):
        with dist._coalescing_manager():
            for out, x in zip(outs, xs):
                collective(out, x)
    assert torch.cat(parts).tolist() == [SIZE] * 3


def test_futures_and_inference_mode():
    with torch.inference_mode():
        outs = [torch.zeros(1) for _ in range(SIZE)]
        work = dist.all_gather(outs, torch.ones(1), async_op=True)
        assert torch.cat(work.get_future().wait()).tolist() == [1] * SIZE
    assert work.is_completed()


def test_subgroups():
    group = dist.new_group([0, LAST])
    x = torch.tensor([RANK + 1])
    if RANK in (0, LAST):
        dist.all_reduce(x, group=group)
        assert x.item() == 1 + SIZE
        dist.destroy_process_group(group)
