"""Gradients through the collectives, against autograd on one process that holds every input."""

import pytest

import ringcoll as rc

RANK, SIZE = rc.rank(), rc.size()
if SIZE > 4:
    pytest.skip("importing torch on many ranks is slow", allow_module_level=True)
torch = pytest.importorskip("torch")

CASES = {
    "allreduce": (rc.allreduce, lambda xs, _: sum(xs)),
    "mean": (lambda x: rc.allreduce(x, op="mean"), lambda xs, _: sum(xs) / SIZE),
    "reduce_scatter": (
        lambda x: rc.reduce_scatter(x, -1, op=rc.Average, sizes="balanced"),
        lambda xs, rank: (sum(xs) / SIZE).tensor_split(SIZE, -1)[rank],
    ),
    "all_gather": (lambda x: rc.all_gather(x, 1), lambda xs, _: torch.cat(xs, 1)),
    "ragged": (
        lambda x: rc.all_gather(x[: RANK + 1]),
        lambda xs, _: torch.cat([x[: rank + 1] for rank, x in enumerate(xs)]),
    ),
    "scalars": (lambda x: rc.all_gather(x[0, 0]), lambda xs, _: torch.stack(xs)[:, 0, 0]),
    "dict": (
        lambda x: rc.grouped_allreduce({"n": 1, "i": x.long(), "unused": x * 2, "x": x})["x"],
        lambda xs, _: sum(xs),
    ),
    "groups": (
        lambda x: rc.grouped_all_gather(rc.grouped_reduce_scatter((x, x), sizes="balanced"))[1],
        lambda xs, _: sum(xs),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(name):
    distributed, alone = CASES[name]
    torch.manual_seed(0)
    xs = [torch.randn(5, 7).double().requires_grad_() for _ in range(SIZE)]
    x = xs[RANK].detach().requires_grad_()
    (grad,) = torch.autograd.grad(distributed(x).pow(3).sum() * (RANK + 1), x, create_graph=True)
    total = sum(alone(xs, rank).pow(3).sum() * (rank + 1) for rank in range(SIZE))
    grads = torch.autograd.grad(total, xs, create_graph=True)
    torch.testing.assert_close(grad, grads[RANK])
    grad.square().sum().backward()
    sum(each.square().sum() for each in grads).backward()
    torch.testing.assert_close(x.grad, xs[RANK].grad)


def test_nothing_is_detached_silently():
    x = torch.ones(SIZE, requires_grad=True)
    for call in (
        lambda: rc.allreduce(x, op=rc.Max),
        lambda: rc.grouped_allreduce([x], op=rc.Adasum),
        lambda: rc.allreduce(x, out=torch.ones(SIZE)),
        lambda: rc.all_to_all(x),
    ):
        with pytest.raises(TypeError, match="requires grad"):
            call()
    with torch.no_grad():
        assert not rc.submit(rc.allreduce, x, op=rc.Max).result().requires_grad
