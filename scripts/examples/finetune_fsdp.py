"""Fine-tunes distilgpt2 for a few steps under FSDP2. It needs `pip install transformers`.

ringcoll run -n 2 scripts/examples/finetune_fsdp.py [ringcoll|gloo]
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import ringcoll.torch  # noqa: F401  (registers the backend)

MODEL = "distilbert/distilgpt2"
SENTENCES = [
    "A ring passes each chunk to the right until every rank has added its share.",
    "The finished chunks then go round once more, so that all ranks hold the sum.",
    "Small messages ride along with the digest that opens every call on the ring.",
    "A rank that is late is named, and so is a rank that has left the job early.",
]


def load():
    """The model, and this rank's batch."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(SENTENCES[dist.get_rank() % len(SENTENCES)])
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_pretrained(MODEL).train(), torch.tensor([tokens.input_ids])


def shard(model, group):
    mesh = DeviceMesh.from_group(group, "cpu")
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


if __name__ == "__main__":
    dist.init_process_group(sys.argv[1] if sys.argv[1:] else "ringcoll")
    model, batch = load()
    optimizer = torch.optim.AdamW(shard(model, dist.group.WORLD).parameters(), lr=5e-5)
    for number in range(5):
        loss = step(model, optimizer, batch)
        dist.all_reduce(loss)
        if dist.get_rank() == 0:
            print(f"step {number}: loss {loss / dist.get_world_size():.6f}")
    dist.destroy_process_group()
