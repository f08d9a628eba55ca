import importlib

import numpy as np
import pytest
import reference

import ringcoll as rc

if rc.size() > 4:
    pytest.skip("importing torch on many ranks is slow", allow_module_level=True)
torch = pytest.importorskip("torch")


def as_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(reference.BFLOAT16)
    return tensor.numpy()


@pytest.mark.parametrize(
    "name", ["float32", "float16", "bfloat16", "complex64", "int64", "uint8", "bool"]
)
def test_tensors_give_the_bits_of_arrays(ring, rank, size, name):
    torch.manual_seed(rank)
    x = (torch.rand(3, 2 * size, 7) * 9).to(getattr(torch, name))
    for collective in (rc.allreduce, rc.reduce_scatter, rc.all_gather, rc.all_to_all):
        axis = () if collective is rc.allreduce else (1,)
        expected = collective(as_array(x), *axis, comm=ring)
        for _ in range(2):
            result = collective(x, *axis, comm=ring)
            assert (type(result), result.dtype) == (torch.Tensor, x.dtype)
            reference.assert_same_bits(as_array(result), expected)


def test_in_place_keeps_the_layout_and_the_storage(ring, size):
    base = torch.arange(120.0).reshape(2, 3, 4, 5)
    for x in (base.clone(), base.contiguous(memory_format=torch.channels_last), base.clone()):
        before = x.data_ptr(), x.stride()
        assert rc.allreduce(x, out=x, comm=ring) is x
        assert torch.equal(x, base * size)
        assert (x.data_ptr(), x.stride()) == before
        x.untyped_storage().resize_(0)


def test_lazy_views_are_resolved(ring, size):
    z = torch.tensor([1 + 2j])
    for x in (z, z.conj(), z.real[0], z.conj().imag[0], torch.empty(0, 2)):
        assert torch.equal(rc.allreduce(x, comm=ring), x * size)


def test_arrays_and_tensors_mix(ring, rank, size):
    x = torch.ones(5) if rank else np.ones(5, "f")
    assert rc.allreduce(x, out=np.zeros(5, "f"), comm=ring).tolist() == [size] * 5
    assert type(rc.allreduce(x, comm=ring)) is type(x)
    tensor, array = rc.grouped_allreduce([torch.ones(2), np.ones(2)], comm=ring)
    assert (type(tensor), type(array)) == (torch.Tensor, np.ndarray)


def test_parameters_are_never_detached_silently(rank):
    weight = torch.nn.Parameter(torch.full((3,), float(rank)))
    with torch.no_grad():
        rc.broadcast(weight, out=weight)
    assert weight.tolist() == [0] * 3
    with pytest.raises(TypeError, match="requires grad"):
        rc.broadcast(weight)


def test_tensors_that_cannot_travel():
    rc.allreduce(torch.ones(3))
    for tensor, cause in [
        (torch.ones(3, device="meta"), "on meta"),
        (torch.ones(3).to_sparse(), "sparse"),
        (torch.ones(3).to(torch.float8_e5m2), "float8"),
    ]:
        with pytest.raises(TypeError, match=cause):
            rc.allreduce(tensor)
    with pytest.raises(ValueError, match="overlaps itself"):
        rc.allreduce(torch.ones(3), out=torch.ones(1).expand(3))


@pytest.mark.parametrize("count", [1, 4])
def test_a_negated_view_is_right_after_a_plain_one(size, count):
    z = torch.complex(torch.ones(count), torch.arange(1.0, count + 1))
    contiguous = z.conj().imag.as_strided((count,), (1,))
    for x in (torch.ones(count), contiguous, contiguous, z.conj().imag):
        assert torch.equal(rc.allreduce(x), x.resolve_neg() * size)
        assert torch.equal(rc.grouped_allreduce([x])[0], x.resolve_neg() * size)


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda x: rc.allreduce(x, out=x),
        lambda x: rc.allreduce(np.ones(4, "f"), out=x),
        lambda x: rc.broadcast(x[::2], out=x[::2]),
        lambda x: rc.grouped_allreduce({"x": x}, out={"x": x}),
        lambda x: rc.submit(rc.allreduce, x, out=x).result(),
    ],
)
def test_autograd_sees_a_write_to_out(overwrite):
    w = torch.ones(4, requires_grad=True)
    for _ in range(3):
        x = torch.ones(4)
        loss = (w * x).sum()
        rc.allreduce(x)
        loss.backward(retain_graph=True)
        overwrite(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_forward_mode_tangent_is_not_dropped():
    x, forward_ad = torch.ones(3), torch.autograd.forward_ad
    with forward_ad.dual_level():
        rc.allreduce(x)
        with pytest.raises(TypeError, match="tangent"):
            rc.allreduce(forward_ad.make_dual(x.clone(), x))


def test_a_submitted_tensor_may_be_given_other_data(rank, size):
    weight = torch.ones(3)
    with rc.Ring() as ring:
        if rank:
            rc.barrier()
        rc.submit(rc.barrier, ring)
        future = rc.submit(rc.allreduce, weight, comm=ring)
        weight.data = torch.zeros(5)
        if not rank:
            rc.barrier()
        assert future.result().tolist() == [size] * 3


def test_a_tensor_as_an_option_is_read_each_time(rank, size):
    root = torch.tensor(0)
    for owner in (0, size - 1):
        assert rc.broadcast(rank, root.fill_(owner)) == owner


@pytest.mark.parametrize("function", [rc.broadcast, rc.scatter])
def test_a_rank_that_passes_none_gets_the_roots_kind_of_value(rank, size, function):
    for x in [np.ones(size), torch.ones(size, dtype=torch.float64)] * 2:
        given = x if rank == 0 else None if rank == 1 else np.zeros(size)
        result = function(given)
        assert type(result) is (type(x) if rank < 2 else np.ndarray) and result[0] == 1
    for x in [1.5, np.array(1.5)] * 2:
        assert type(rc.broadcast(None if rank else x)) is type(x)


def make_fx(function, x):
    return importlib.import_module("torch.fx.experimental.proxy_tensor").make_fx(function)(x)


TRACERS = {
    "jit.trace": lambda function, x: torch.jit.trace(function, x, check_trace=False),
    "func.grad": lambda function, x: torch.func.grad(function)(x),
    "func.vmap": lambda function, x: torch.func.vmap(function)(x[None]),
    "func.functionalize": lambda function, x: torch.func.functionalize(function)(x),
    "fx": make_fx,
}
if not hasattr(torch.jit, "trace"):  # as in torch 2.16
    del TRACERS["jit.trace"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("background", [False, True])
def test_a_tracer_is_refused_and_the_ring_goes_on(rank, size, tracer, background):
    def total(x):
        return (rc.submit(rc.allreduce, x).result() if background else rc.allreduce(x)).sum()

    x = torch.ones(4)
    assert total(x) == 4 * size  # so that the traced call would be a repeat
    with pytest.raises(rc.PeerError if rank else TypeError, match="cannot follow a ringcoll call"):
        total(x) if rank else TRACERS[tracer](total, x)
    assert total(10 * x) == 40 * size


def test_a_number_does_not_stand_in_for_a_tensor(rank, needs):
    needs(2)
    with pytest.raises(rc.MismatchError, match="int64"):
        rc.allreduce(torch.ones((), requires_grad=True) if rank else 0)


def test_strided_arrays_and_tensors_mix(size):
    for x in (np.full((4, 2), 1.5, "f")[:, 0], torch.full((4, 2), 1.5)[:, 0]) * 2:
        for out in (np.zeros((4, 2), "f")[:, 1], torch.zeros(4, 2)[:, 1]):
            assert rc.allreduce(x, out=out).tolist() == [1.5 * size] * 4


def test_tensors_that_only_look_plain():
    whole = torch.ones(64)
    part = whole[16:]
    rc.grouped_allreduce([part, part.byte(), part.char()])
    for dtype in (torch.uint4, torch.int4):
        with pytest.raises(TypeError, match="not supported"):
            rc.allreduce(torch.empty(2, dtype=dtype))
    whole.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(TypeError, match="no memory"):
        rc.allreduce(part)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_exact_sums(dtype, size):
    x = torch.tensor([[256.0, 3], [1, 0], [-256, 4]]).to(getattr(torch, dtype))
    total, columns = rc.exact.sum(x), rc.exact.mean(x.T, axis=1)
    assert (total.dtype, total.shape, total.item()) == (x.dtype, (), 8 * size)
    assert torch.equal(columns, torch.tensor([1 / 3, 7 / 3], dtype=torch.float64).to(x.dtype))
    assert rc.exact.vdot(x[:, 1], x[:, 1].conj()) == 25 * size
    with pytest.raises(TypeError, match="requires grad"):
        rc.exact.norm(x.requires_grad_())
