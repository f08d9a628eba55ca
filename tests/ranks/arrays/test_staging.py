import pytest

import ringcoll as rc

if rc.size() > 4:
    pytest.skip("importing torch on many ranks is slow", allow_module_level=True)
torch = pytest.importorskip("torch")
gpu = pytest.importorskip("gpus").gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_results_are_those_of_cpu_tensors(gpu, rank, size, dtype):
    torch.manual_seed(rank)
    whole = (torch.rand(2 * size, 3 * size) * 9).to(dtype)
    for x in (whole, whole.T, whole[:0]):
        for call in (rc.allreduce, rc.reduce_scatter, rc.all_gather, rc.all_to_all, rc.broadcast):
            expected = call(x)
            for out in (None, None, gpu.put(torch.zeros_like(expected))):
                result = call(gpu.put(x), out=out)
                assert gpu.holds(result) and (out is None or result is out)
                assert (result.dtype, result.tolist()) == (dtype, expected.tolist())


def test_in_place_and_beside_cpu_tensors(gpu, rank, size):
    base, host = gpu.put(torch.ones(4)), torch.ones(2)
    xs = {"strided": base[::2], "again": base[::2], "host": host}
    assert rc.grouped_allreduce(xs, out=xs) is xs
    assert (base.tolist(), host.tolist()) == ([size, 1] * 2, [size] * 2)
    assert rc.allreduce(base if rank else torch.ones(4), out=torch.empty(4))[1] == size
    assert rc.broadcast(None if rank else host, out=base[:2]).tolist() == [size] * 2


def test_an_error_leaves_the_tensor_alone(gpu, rank, needs):
    needs(2)
    x = gpu.put(torch.ones(2 + (rank == 1)))
    with pytest.raises(rc.MismatchError):
        rc.allreduce(x, out=x)
    with pytest.raises(ValueError, match="overlaps itself"):
        rc.allreduce(torch.ones(2), out=x[:1].expand(2))
    assert set(x.tolist()) == {1}


def test_gradients_stay_on_the_device(gpu, size):
    x = gpu.put(torch.ones(2)).requires_grad_()
    with pytest.raises(TypeError, match="requires grad"):
        rc.broadcast(x)
    result = rc.all_gather(x)
    result.backward(gpu.put(torch.ones(2 * size)))
    assert gpu.holds(result) and x.grad.tolist() == [size] * 2


def test_a_call_follows_the_stream_on_which_it_was_made(gpu, size):
    with gpu.late(torch.ones(3)) as x:
        result = rc.allreduce(x)
    assert result.tolist() == [size] * 3
    for timeout in (60, None):  # in the ring's thread, and perhaps in this one
        with gpu.late(torch.ones(3)) as x:
            future = rc.submit(rc.allreduce, x, out=x)
        assert future.result(timeout).tolist() == [size] * 3
