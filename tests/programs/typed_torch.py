"""As typed_core.py, for tensors and for the aliases."""

from concurrent.futures import Future
from typing import assert_type

import horovod
import horovod.torch as hvd
import popdist
import torch
from horovod.common.exceptions import HorovodInternalError
from horovod.torch.elastic import TorchState
from horovod.torch.mpi_ops import allgather

import ringcoll as rc


def right(x: torch.Tensor, model: torch.nn.Linear) -> None:
    assert_type(rc.allreduce(x), torch.Tensor)
    assert_type(rc.all_gather(model.weight), torch.Tensor)
    assert_type(rc.reduce(x, out=x), torch.Tensor | None)
    assert_type(rc.submit(rc.reduce_scatter, x, 1), Future[torch.Tensor])
    assert_type(hvd.allreduce(x, op=hvd.Sum), torch.Tensor)
    assert_type(allgather(x), torch.Tensor)
    assert_type(hvd.elastic.TorchState(model), TorchState)
    assert_type(HorovodInternalError("").ranks, list[int])
    assert_type(horovod.__version__, str)
    assert_type(popdist.getNumInstances(), int)


def wrong(x: torch.Tensor) -> None:
    rc.allreduce(x).astype(float)  # mistake: attr-defined
    hvd.allreduce(1.5)  # mistake: arg-type
    hvd.allreduce_async(x).sum()  # mistake: attr-defined
    hvd.rank().upper()  # mistake: attr-defined
    popdist.getNumInstances(1)  # mistake: call-arg
