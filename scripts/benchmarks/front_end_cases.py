"""What the front ends add to a blocking allreduce of 16 bytes. All are timed in turn, in one job.

python scripts/benchmarks/fair.py scripts/benchmarks/front_end_cases.py
"""

import numpy as np
import torch
import torch.distributed as dist
from workloads import race

import ringcoll as rc
import ringcoll.horovod.torch as hvd
import ringcoll.torch  # registers the backend


class IdleGroup(dist.ProcessGroup):
    """It does nothing, which leaves the time of torch's own wrapper."""

    def allreduce(self, tensors, opts):
        return None


dist.init_process_group("ringcoll", init_method="mpi://")
hvd.init()
array, x, idle = np.zeros(4, np.float32), torch.ones(4), IdleGroup(rc.rank(), rc.size())

dist.all_reduce(x)
assert hvd.allreduce(x, op=hvd.Sum).tolist() == [rc.size() ** 2] * 4
x.zero_()
cases = {
    "rc.allreduce, array, in place": lambda: rc.allreduce(array, out=array),
    "rc.allreduce, tensor, in place": lambda: rc.allreduce(x, out=x),
    "rc.allreduce, tensor": lambda: rc.allreduce(x),
    "dist.all_reduce": lambda: dist.all_reduce(x),
    "dist.all_reduce, on a group that does nothing": lambda: dist.all_reduce(x, group=idle),
    "hvd.allreduce_": lambda: hvd.allreduce_(x),
    "hvd.allreduce": lambda: hvd.allreduce(x),
}
for title, seconds in race(cases, 101).items():
    if rc.rank() == 0:
        print(f"{seconds * 1e6:6.2f} µs  {title}")
dist.destroy_process_group()
