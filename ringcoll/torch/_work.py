"""The handles that torch waits on."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringcoll import RingError, RingTimeoutError
from ringcoll._front import Delivery
from ringcoll._torch_private import uncompiled
from ringcoll.torch._futures import QueuedFuture

_init_work = dist.Work.__init__  # quicker than through `super`, and every call makes a Work


@uncompiled
class FinishedWork(dist.Work):
    """A call that has already ended well."""

    def __init__(self, outputs: list[Any]) -> None:
        _init_work(self)
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> BaseException | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        future = torch.futures.Future()
        future.set_result(self._outputs)
        return future


@uncompiled
class QueuedWork(FinishedWork):
    def __init__(self, outputs: list[Any], future: QueuedFuture) -> None:
        super().__init__(outputs)
        self._future = future

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._future.block(timeout.total_seconds() if timeout else None):
            raise RingTimeoutError(f"the collective is still running after {timeout}")
        if self._future.error:
            raise self._future.error
        return True

    def is_completed(self) -> bool:
        return bool(self._future.done())

    def exception(self) -> BaseException | None:
        return self._future.error

    def get_future(self) -> Any:
        return self._future


@uncompiled
class MessageWork(FinishedWork):
    def __init__(self, outputs: list[Any], delivery: Delivery, timeout: float) -> None:
        super().__init__(outputs)
        self._delivery = delivery
        self._timeout = timeout

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._delivery.wait(timeout.total_seconds() if timeout else self._timeout)
        return True

    def is_completed(self) -> bool:
        return self._delivery.has_ended()

    def exception(self) -> BaseException | None:
        return self._delivery.error

    def get_future(self) -> Any:
        raise RingError("as on Gloo, a send or a receive has no future: use wait or is_completed")

    def source_rank(self) -> int:
        return self._delivery.source

    _source_rank = source_rank
