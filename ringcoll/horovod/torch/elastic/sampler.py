"""ElasticSampler."""

import random
from collections.abc import Iterator, Sized
from itertools import cycle, islice

import torch.utils.data

from ringcoll.horovod.torch._session import rank, size


class ElasticSampler(torch.utils.data.Sampler):
    """Deals out to the ranks the samples of an epoch that `record_batch` has not yet counted.

    Put it in the TorchState, and call `set_epoch` at the end of each epoch. With `pad`, the epoch's
    first samples fill up its last round, so that every rank gets the same number.
    """

    def __init__(
        self, dataset: Sized, shuffle: bool = True, seed: int = 0, *, pad: bool = True
    ) -> None:
        self.dataset, self.shuffle, self.seed, self.pad = dataset, shuffle, seed, pad
        self.epoch = self.processed_num = 0
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Every rank has finished its next `batch_size` samples."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Deal again, to the ranks that there are now."""
        self.rank, self.num_replicas = rank(), size()
        order = list(range(len(self.dataset)))
        if self.shuffle:
            random.Random(self.seed + self.epoch).shuffle(order)
        self.remaining_indices = order[self.processed_num :]
        # Not from the remaining samples, or a reset would change what the last batch holds.
        missing = -len(self.remaining_indices) % self.num_replicas if self.pad else 0
        dealt = [*self.remaining_indices, *islice(cycle(order), missing)]
        self.indices = dealt[self.rank :: self.num_replicas]
        self.num_samples, self.total_size = len(self.indices), len(dealt)

    def __iter__(self) -> Iterator[int]:
        return iter(self.indices)

    def __len__(self) -> int:
        return self.num_samples
