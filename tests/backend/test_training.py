"""torch's parallel wrappers, each against one process on the whole batch."""

import copy

import pytest
import torch
from torch import nn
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
