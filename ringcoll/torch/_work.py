"""The handles that torch waits on."""

from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ringcoll._errors import RingTimeoutError
from ringcoll._link.post import Delivery


class CollectiveWork(dist.Work):
    """With no `future`, the collective has already run."""

    def __init__(self, outputs: list[Any], future: Future[Any] | None = None) -> None:
        super().__init__()
        self._outputs = outputs
        self._future = future

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._future:
            if timeout and not wait([self._future], timeout.total_seconds()).done:
                raise RingTimeoutError(f"the collective is still running after {timeout}")
            self._future.result()
        return True

    def is_completed(self) -> bool:
        return not self._future or self._future.done()

    def exception(self) -> BaseException | None:
        return self._future.exception() if self._future and self._future.done() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Any]:
        self.wait()
        return self._outputs

    def get_future(self) -> Any:
        ready, outputs, future = torch.futures.Future(), self._outputs, self._future

        def result(_: object) -> list[Any]:
            if future:
                future.result()
            return outputs

        # DDP crashes on a future failed by set_exception, but not on one whose callback raised.
        finished = ready.then(result)
        if future:
            future.add_done_callback(lambda _: ready.set_result(None))
        else:
            ready.set_result(None)
        return finished


class MessageWork(dist.Work):
    def __init__(self, delivery: Delivery) -> None:
        super().__init__()
        self._delivery = delivery

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._delivery.wait(timeout.total_seconds() if timeout else None)
        return True

    def is_completed(self) -> bool:
        return self._delivery.Test()

    def _source_rank(self) -> int:
        return self._delivery.source
