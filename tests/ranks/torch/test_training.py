"""torch's parallel wrappers, each against one process on the whole batch."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import ringcoll as rc

RANK, SIZE = rc.rank(), rc.size()


@pytest.fixture
def mesh():
    return init_device_mesh("cpu", (SIZE,))


@pytest.fixture
def models():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 12), nn.Tanh(), nn.Linear(12, 7)).double()
    return model, copy.deepcopy(model)


def batch(step, ranks):
    seeds = [torch.Generator().manual_seed(100 * step + rank) for rank in ranks]
    return torch.cat([torch.randn(4, 5, generator=seed) for seed in seeds]).double()


def train(model, ranks, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        model(batch(step, ranks)).square().mean().backward()
        optimizer.step()
    weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return [weight.detach() for weight in weights]


def test_ddp_with_unused_parameters(models):
    for model in models:
        model.unused = nn.Parameter(torch.ones(2).double())
    wrapped = DistributedDataParallel(models[0], find_unused_parameters=True)
    assert_close(train(wrapped, [RANK]), train(models[1], range(SIZE)))


def test_ddp_no_sync(models):
    wrapped = DistributedDataParallel(models[0])
    with wrapped.no_sync():
        wrapped(batch(0, [RANK])).mean().backward()
    wrapped(batch(1, [RANK])).mean().backward()
    for step in (0, 1):
        models[1](batch(step, range(SIZE))).mean().backward()
    assert_close(*([p.grad for p in model.parameters()] for model in models))


def test_ddp_join_agrees_with_gloo(models, gloo):
    for model, group in zip(models, (None, gloo)):
        wrapped = DistributedDataParallel(model, process_group=group)
        with wrapped.join():
            train(wrapped, [RANK], steps=1 + RANK)
    assert_close(*(model.state_dict() for model in models))


def power_state(group):
    return power_sgd.PowerSGDState(group, start_powerSGD_iter=2, min_compression_rate=0.5)


HOOKS = {
    "power_sgd": (power_sgd.powerSGD_hook, power_state),
    "wrapped_power_sgd": (
        default_hooks.fp16_compress_wrapper(power_sgd.powerSGD_hook),
        power_state,
    ),
    "fp16": (default_hooks.fp16_compress_hook, lambda group: group),
    "local_sgd": (
        local_sgd.post_localSGD_hook,
        lambda group: local_sgd.PostLocalSGDState(group, group, start_localSGD_iter=2),
    ),
}


@pytest.mark.parametrize("name", HOOKS)
def test_ddp_hooks_agree_with_gloo_in_several_buckets_with_late_ranks(models, gloo, name):
    hook, make_state = HOOKS[name]
    buckets = []

    def late(state, bucket):
        buckets.append(bucket.index())
        time.sleep(0.005 * (len(buckets) % SIZE == RANK))
        return hook(state, bucket)

    def one_by_one(state, bucket):
        """Gloo itself cannot order the calls of several buckets' callbacks."""
        (future := hook(state, bucket)).wait()
        return future

    weights = []
    for model, group, each in zip(models, (dist.group.WORLD, gloo), (late, one_by_one)):
        wrapped = DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-4)
        wrapped.register_comm_hook(make_state(group), each)
        weights.append(train(wrapped, [RANK], steps=5))
    tolerance = 1e-2 if name in ("fp16", "wrapped_power_sgd") else 1e-7
    assert_close(*weights, atol=tolerance, rtol=0)
    assert max(buckets) > 0


@pytest.fixture
def compiled():
    torch.compiler.reset()  # or ringcoll would run what was compiled for Gloo
    return lambda function, **options: torch.compile(function, backend="aot_eager", **options)


def test_compiled_ddp(models, compiled, group):
    wrapped = compiled(DistributedDataParallel(models[0], process_group=group))
    assert_close(train(wrapped, [RANK], steps=2), train(models[1], range(SIZE), steps=2))


@pytest.mark.slow
def test_compiled_ddp_with_buffers_and_a_hook(models, compiled, gloo):
    weights = []
    for model, group in zip(models, (None, gloo)):
        model.append(nn.BatchNorm1d(7).double())
        wrapped = DistributedDataParallel(model, process_group=group)
        wrapped.register_comm_hook(group, default_hooks.allreduce_hook)
        weights.append(train(compiled(wrapped), [RANK]))
    assert_close(*weights)


@pytest.mark.slow
def test_collectives_in_a_compiled_graph(compiled, group):
    def program(x):
        dist.all_reduce(x := x + 1, group=group)
        whole = functional.all_gather_tensor(x, 0, group)
        part = functional.reduce_scatter_tensor(whole, "sum", 0, group)
        return functional.all_to_all_single(part.repeat(SIZE), None, None, group) + 0

    assert compiled(program, fullgraph=True)(torch.zeros(1)).tolist() == [SIZE**2] * SIZE


@pytest.mark.slow
def test_calls_that_break_a_compiled_graph(compiled, group):
    def program(x):
        work = dist.all_reduce(x := x + 1, group=group, async_op=True)
        work.wait()
        dist.barrier(group)
        return work.get_future().then(lambda done: done.value()[0] * 2).wait() + x

    assert compiled(program)(torch.zeros(1)).item() == 3 * SIZE


def test_saving_in_the_background_while_training(models, group, tmp_path):
    folder = [tmp_path]
    dist.broadcast_object_list(folder, 0, group)
    wrapped = DistributedDataParallel(models[0], process_group=dist.new_group())
    saving = dcp.async_save(models[0].state_dict(), checkpoint_id=folder[0], process_group=group)
    train(wrapped, [RANK])
    saving.result()
    dcp.load(state := models[0].state_dict(), checkpoint_id=folder[0], process_group=group)
    assert_close(state, models[1].state_dict())


def test_loading_a_state_that_only_rank_0_has(models, mesh):
    fully_shard(models[0], mesh=mesh)
    state = {name: x + 1 for name, x in models[1].state_dict().items()}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(models[0], {} if RANK else dict(state), options=options)
    assert_close({name: x.full_tensor() for name, x in models[0].state_dict().items()}, state)


@pytest.mark.parametrize("hybrid", [False, True])
def test_fsdp2(models, mesh, hybrid):
    if hybrid and torch.__version__ < "2.8":
        pytest.skip("torch's own HSDP code fails on CPUs")
    if hybrid:
        replicas = 2 if SIZE % 2 == 0 else 1
        mesh = init_device_mesh(
            "cpu", (replicas, SIZE // replicas), mesh_dim_names=("copy", "shard")
        )
    for module in (models[0][0], models[0]):
        fully_shard(module, mesh=mesh)
    assert_close(train(models[0], [RANK]), train(models[1], range(SIZE)))


def test_tensor_parallelism(models, mesh):
    parallelize_module(models[0], mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    assert_close(train(models[0], [0]), train(models[1], [0]))


def test_dtensor_redistribution(mesh):
    whole = torch.arange(35.0).reshape(5, 7)
    x = distribute_tensor(whole, mesh, [Shard(0)])
    for placement in (Shard(1), Replicate(), Shard(0)):
        x = x.redistribute(mesh, [placement])
        assert_close(x.full_tensor(), whole)
    partial = DTensor.from_local(whole, mesh, [Partial()])
    for placement in (Shard(1), Replicate()):
        assert_close(partial.redistribute(mesh, [placement]).full_tensor(), whole * SIZE)
