"""A GPU for the tests of staging, and a stand-in for machines that have none.

The stand-in shows which copies are made and on which stream, but not that CUDA agrees.
"""

import threading
from contextlib import contextmanager

import pytest
import torch


class RealGpu:
    def put(self, x):
        return x.cuda()

    def holds(self, x):
        return x.is_cuda

    @contextmanager
    def late(self, x):
        """`x`, on a new stream that will take a while to write it."""
        with torch.cuda.stream(torch.cuda.Stream()):
            values, tensor = x.cuda(), torch.zeros_like(x, device="cuda")
            torch.cuda.current_stream().synchronize()
            torch.cuda._sleep(200_000_000)
            yield tensor.copy_(values)


class _Stream:
    device = 0

    def __init__(self):
        self.queued = []

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


class _Current(threading.local):
    stream = _Stream()


_current = _Current()


@contextmanager
def _selecting(stream):
    before, _current.stream = _current.stream, stream
    try:
        yield
    finally:
        _current.stream = before


class _OnDevice(torch.Tensor):
    """Its memory is behind its stream until a copy to or from the host has waited for that."""

    is_cpu, is_cuda = False, True

    def new_empty(self, shape):
        """Inside a backward pass, torch would make a plain tensor."""
        return torch.zeros(shape, dtype=self.dtype).as_subclass(_OnDevice)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_ and not all(type(x) is cls for x in args[:2]):
            _current.stream.synchronize()
        return super().__torch_function__(function, types, args, kwargs)


class PretendGpu:
    def __init__(self, monkeypatch):
        empty, self.pinned = torch.empty, 0

        def unpinned_empty(*args, pin_memory=False, **kwargs):
            self.pinned += pin_memory
            return empty(*args, **kwargs)

        monkeypatch.setattr(torch, "empty", unpinned_empty)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: _current.stream)
        monkeypatch.setattr(torch.cuda, "stream", _selecting)
        # Or torch.distributed would make its calls with the subclass switched off.
        c10d = torch.distributed.distributed_c10d
        monkeypatch.setattr(c10d, "has_torch_function", lambda _: False, raising=False)

    def put(self, x):
        return x.clone().as_subclass(_OnDevice)

    def holds(self, x):
        return type(x) is _OnDevice and self.pinned > 0

    @contextmanager
    def late(self, x):
        memory, stream = torch.zeros_like(x), _Stream()
        stream.queued.append(lambda: memory.copy_(x))
        with _selecting(stream):
            yield memory.as_subclass(_OnDevice)


@pytest.fixture(params=["cuda", "pretend"])
def gpu(request, monkeypatch):
    if request.param == "pretend":
        return PretendGpu(monkeypatch)
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return RealGpu()
