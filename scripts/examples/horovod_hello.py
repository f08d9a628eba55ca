"""poprun --num-replicas 8 --num-instances 4 python hello.py [Average|Sum|Adasum]"""

import sys

import horovod.torch as hvd
import popdist
import torch

if popdist.isPopdistEnvSet():
    hvd.init()
    index = popdist.getInstanceIndex()
    x = torch.tensor([1, 0], dtype=torch.float32) * index
    y = torch.tensor([0, 1], dtype=torch.float16) * index
    for op in sys.argv[1:] or ["Average"]:
        results = hvd.grouped_allreduce([x, y], op=getattr(hvd, op))
        print(op, *(f"{result.dtype} {result.tolist()}" for result in results))
else:
    print("not started by poprun")
