"""Tensor-parallel generation on Gloo, on ringcoll and in one process, in turn. For compare.py.

Plain torchrun starts it: generation_cases.py SAMPLES
"""

import json
import os
import signal
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import ringcoll.torch  # noqa: F401  (registers the backend)

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import generate_tensor_parallel as example

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
dist.init_process_group("ringcoll")
rank, (model, _, prompt) = dist.get_rank(), example.load()
dist.all_gather_object(pids := [None] * dist.get_world_size(), os.getpid())
whole = example.Shard(model)
right = model.generate(torch.tensor([prompt]), max_new_tokens=example.TOKENS, do_sample=False)


def timed(shard):
    start, tokens = time.perf_counter(), shard.generate(prompt)
    seconds = time.perf_counter() - start
    assert tokens == right[0].tolist()
    return seconds / example.TOKENS


def alone(threads):
    """The other ranks are stopped meanwhile, so that this one has the cores."""
    if rank == 0:
        for pid in pids[1:]:
            os.kill(pid, signal.SIGSTOP)
        try:
            torch.set_num_threads(threads)
            return timed(whole)
        finally:
            torch.set_num_threads(1)
            for pid in pids[1:]:
                os.kill(pid, signal.SIGCONT)


rivals = {
    "one process, 1 thread": partial(alone, 1),
    "one process, 2 threads": partial(alone, 2),
    "2 ranks on Gloo": partial(timed, example.Shard(model, dist.new_group(backend="gloo"))),
    "2 ranks on ringcoll": partial(timed, example.Shard(model, dist.group.WORLD)),
}
times = {title: [] for title in rivals}
for _ in range(1 + int(sys.argv[1])):
    for title, rival in rivals.items():
        dist.barrier()
        times[title].append(rival())
if rank == 0:
    for title, seconds in times.items():
        print(json.dumps({"title": title, "seconds": statistics.median(seconds[1:])}))
dist.barrier()
dist.destroy_process_group()
