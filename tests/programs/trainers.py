"""Knows nothing of ringcoll. Each framework makes its own group, and trains a tiny model.

trainers.py FOLDER [FRAMEWORK]: each rank writes its losses to FOLDER/RANK.json.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

FOLDER = Path(sys.argv[1])
torch.manual_seed(0)
POINTS, TOKENS = torch.randn(48, 5), torch.randint(6, (48, 8))


def perceptron():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))


def error(model, x):
    return (model(x) - x[:, :1]).square().mean()


def with_lightning():
    import lightning

    losses = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = perceptron()

        def training_step(self, x):
            loss = error(self.model, x)
            self.log("loss", loss, sync_dist=True)
            losses.extend(self.all_gather(loss).tolist())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        max_epochs=1,
        default_root_dir=FOLDER,
        enable_progress_bar=False,
    )
    trainer.fit(Module(), DataLoader(POINTS, batch_size=4, num_workers=1))
    return losses


def with_accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model = perceptron()
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        DataLoader(POINTS, batch_size=4, shuffle=True),
    )
    losses = []
    for x in loader:
        optimizer.zero_grad()
        loss = error(model, x)
        accelerator.backward(loss)
        optimizer.step()
        losses.extend(accelerator.gather(loss.detach()).tolist())
    accelerator.wait_for_everyone()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    return losses


def with_transformers():
    import transformers

    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    arguments = transformers.TrainingArguments(
        str(FOLDER / "trainer"),
        use_cpu=True,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        learning_rate=0.01,
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate(rows)["eval_loss"]]


report = {}
for name in sys.argv[2:] or ("with_lightning", "with_accelerate", "with_transformers"):
    assert not dist.is_initialized()
    # Under an old group's name, Gloo would find old addresses in torchrun's store.
    dist.distributed_c10d._world.group_count = 100 * len(report)
    torch.manual_seed(1)
    report[name] = {"losses": globals()[name](), "carrier": dist.group.WORLD.name()}
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
(FOLDER / f"{rank}.json").write_text(json.dumps(report))
