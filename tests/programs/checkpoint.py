"""checkpoint.py save|load FOLDER"""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ringcoll.torch  # noqa: F401

action, folder = sys.argv[1:]
dist.init_process_group("ringcoll")
mesh, whole = init_device_mesh("cpu", (dist.get_world_size(),)), torch.arange(35.0).reshape(7, 5)
state = {"weight": distribute_tensor(whole * (action == "save"), mesh, [Shard(0)])}
getattr(dcp, action)(state, checkpoint_id=folder)
assert torch.equal(state["weight"].full_tensor(), whole)
print("ok")
