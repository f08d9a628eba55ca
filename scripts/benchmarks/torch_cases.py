"""torch.distributed on Gloo and on ringcoll, in turn within one job. For compare.py.

torch_cases.py SAMPLES
"""

import importlib.util
import os
import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workloads import perceptron_step, race, report

import ringcoll.torch  # noqa: F401  (registers the backend)
from ringcoll._bench.report import size_text

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
dist.init_process_group("ringcoll", init_method="mpi://")
groups = {"Gloo": dist.new_group(backend="gloo"), "ringcoll": dist.group.WORLD}
samples, ranks = int(sys.argv[1]), dist.get_world_size()


def collective(name, size, dtype=torch.float32):
    whole = torch.zeros(size // dtype.itemsize, dtype=dtype)
    part = whole[: len(whole) // ranks].clone()
    tensors = {"all_reduce": [whole], "reduce_scatter_tensor": [part, whole]}.get(
        name, [whole, part]
    )
    rivals = {key: partial(getattr(dist, name), *tensors, group=g) for key, g in groups.items()}
    for rival in rivals.values():
        tensors[0].zero_()
        tensors[-1].fill_(1)
        rival()
        assert (tensors[0] == (1 if name.startswith("all_gather") else ranks)).all()
    whole.zero_()
    kind = "" if dtype == torch.float32 else ", bfloat16"
    seconds = race(rivals, samples, rewrite=partial(tensors[-1].mul_, 1), barriers=True)
    report(f"`{name}`, {size_text(size)}{kind}", seconds)


def training(title, wrap):
    rivals = {}
    for key, group in groups.items():
        model, batch = finetune.load()
        model = wrap(model, group)
        rivals[key] = partial(
            finetune.step, model, torch.optim.SGD(model.parameters(), 1e-4), batch
        )
    report(f"{title} step of distilgpt2", race(rivals, samples))


# Gloo's threads lose milliseconds a call waiting for a core, which smaller sizes would mostly time.
for name in ("all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor"):
    collective(name, 64 << 20)
collective("all_reduce", 64 << 20, torch.bfloat16)

# The gradients take 16 MiB. DDP's default buckets leave little of that to overlap, and 4 MiB most.
for title, options in {"default buckets": {}, "buckets of 4 MiB": {"bucket_cap_mb": 4}}.items():
    steps = {
        key: perceptron_step(partial(DistributedDataParallel, process_group=group, **options))
        for key, group in groups.items()
    }
    report(f"DDP step of a perceptron, {title}", race(steps, 5 * samples))

if importlib.util.find_spec("transformers"):
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    import finetune_fsdp as finetune

    training("DDP", lambda model, group: DistributedDataParallel(model, process_group=group))
    training("FSDP2", finetune.shard)
dist.destroy_process_group()
