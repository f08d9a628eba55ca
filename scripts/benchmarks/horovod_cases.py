"""The same script for real Horovod and for ringcoll. compare.py runs it on each in turn.

horovod_cases.py SAMPLES
"""

import sys
from functools import partial

import horovod.torch as hvd
import torch
from mpi4py import MPI  # noqa: F401  (so that MPI is started once, for both)
from workloads import REWRITE_BYTES, perceptron_step, race, report, resnet50_shapes

samples = int(sys.argv[1])
hvd.init()


def allreduce(title, shapes, dtype=torch.float32, grouped=hvd.grouped_allreduce):
    xs = [torch.full(shape, hvd.rank() + 1.0, dtype=dtype) for shape in shapes]

    def call():
        return grouped(xs, name=title) if xs[1:] else [hvd.allreduce(xs[0], name=title)]

    assert all((mean == (hvd.size() + 1) / 2).all() for mean in call())
    large = sum(x.nbytes for x in xs) >= REWRITE_BYTES
    rewrite = partial(torch._foreach_mul_, xs, 1) if large else None
    report(title, race({"time": call}, samples, 0.05, rewrite=rewrite, barriers=large))


allreduce("64 MiB float32", [(16 << 20,)])
allreduce("64 MiB float16", [(32 << 20,)], torch.float16)
allreduce("ResNet-50's gradients, grouped", resnet50_shapes())
allreduce("1,000 tensors of 1 KiB, grouped", [(256,)] * 1000)
allreduce("the same, in place", [(256,)] * 1000, grouped=hvd.grouped_allreduce_)
steps = {"time": perceptron_step(None, hvd.DistributedOptimizer), "less": perceptron_step()}
report("a training step, less the same step alone", race(steps, 5 * samples))
