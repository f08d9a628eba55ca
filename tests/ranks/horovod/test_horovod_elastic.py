"""The elastic interface in a job that is not elastic."""

import random

import pytest

import ringcoll as rc

torch = pytest.importorskip("torch")
hvd = pytest.importorskip("ringcoll.horovod.torch")


@pytest.fixture(autouse=True)
def started():
    hvd.init()
    yield
    rc.barrier()
    hvd.shutdown()


def test_run_begins_with_rank_0s_state(rank):
    state = hvd.elastic.ObjectState(epoch=0, names=[rank])
    state.epoch = 10 + rank
    train = hvd.elastic.run(lambda state, a, b: (state.epoch, state.names, a, b))
    assert train(state, 1, b=2) == (10, [0], 1, 2)
    with pytest.raises(TypeError, match="must be its state"):
        train(torch.nn.Linear(1, 1), 1, 2)


def test_restore_goes_back_to_the_commit_every_time(rank):
    torch.manual_seed(rank)
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 + rank, momentum=0.5)
    group, scheduler = optimizer.param_groups[0], torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    state = hvd.elastic.TorchState(model, optimizer, scheduler=scheduler, weights=[])
    torch.nn.init.constant_(model.weight, 8 + rank)
    state.sync()

    def step():
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()
        scheduler.step()
        state.weights.append(model.weight.item())

    step()
    state.commit()
    for _ in range(3):
        step()
        assert (state.weights, group["lr"], scheduler.last_epoch) == ([7, 6.25], 0.25, 2)
        state.restore()
    state.model = other = torch.nn.Linear(2, 1)
    bias = other.bias.item()
    torch.nn.init.constant_(other.bias, 9)
    state.restore()
    assert other.bias.item() == bias


@pytest.mark.parametrize("length", [0, 1, 23])
@pytest.mark.parametrize("pad", [True, False])
def test_the_sampler_deals_what_is_left(rank, size, length, pad):
    order = list(range(length))
    random.Random(5 + 2).shuffle(order)
    sampler = hvd.elastic.ElasticSampler(range(length), seed=5, pad=pad)
    state = hvd.elastic.TorchState(sampler=sampler)
    sampler.set_epoch(2)
    whole = list(sampler)
    padding = (order * size)[: -length % size] if pad else []
    assert whole == (order + padding)[rank::size] and len(sampler) == len(whole)
    sampler.record_batch(0, 2)
    state.commit()
    sampler.set_epoch(3)
    state.restore()
    assert list(sampler) == whole[2:]
