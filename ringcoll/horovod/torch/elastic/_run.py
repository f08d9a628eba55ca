"""The decorator of the training function."""

import functools
import io
import itertools
import pickle
import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from ringcoll._front import summarize
from ringcoll.horovod._elastic.client import Client, connect
from ringcoll.horovod._pickling import dumps
from ringcoll.horovod.common.elastic import State
from ringcoll.horovod.common.exceptions import HostsUpdatedInterrupt
from ringcoll.horovod.torch._session import rank, size
from ringcoll.horovod.torch.mpi_ops import barrier

_Result = TypeVar("_Result")
_GENERATORS = "random generators"
_call_numbers = itertools.count()
_training = False


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """`func(state, ...)` begins with rank 0's state, or after a reset with the last commit."""

    @functools.wraps(func)
    def elastic(state: State, *args: Any, **kwargs: Any) -> _Result:
        global _training
        if not isinstance(state, State):
            raise TypeError(
                "the first argument of an elastic function must be its state, such as a "
                f"TorchState, not {type(state).__name__}"
            )
        # A nested call's number would depend on where the outer one had resumed.
        if _training or not (client := connect(rank(), size())):
            state.sync()
            return func(state, *args, **kwargs)
        keeper = _Keeper(client, f"{next(_call_numbers)} {getattr(func, '__qualname__', '')}")
        keeper.begin(state)
        state._keeper, _training = keeper, True
        try:
            return func(state, *args, **kwargs)
        except HostsUpdatedInterrupt:
            keeper.commit(state)  # for what has been done since the last one
            client.announce_resize()
            raise SystemExit(0) from None
        finally:
            state._keeper, _training = None, False

    return elastic


class _Keeper:
    """For one call of a training function."""

    def __init__(self, client: Client, call: str) -> None:
        self._client, self._call = client, call
        self.hosts_changed = client.hosts_changed

    def begin(self, state: State) -> None:
        ranks, saved = self._client.read(self._call)
        if not ranks:
            state.sync()
            self.commit(state)
            return
        entries = {name: _load(data) for name, data in saved.items()}
        generators = entries.pop(_GENERATORS)
        state._adopt(entries)
        state.restore()
        state.on_reset()
        # Otherwise each rank keeps what was its own, as it would have in an undisturbed run.
        if ranks != size():
            state.sync()
        if rank() < ranks:
            _set_generators(*generators)

    def commit(self, state: State) -> None:
        state.save()
        self.keep(state._entries())
        barrier()

    def keep(self, entries: dict[str, Any]) -> None:
        generators = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
        entries = entries | {_GENERATORS: generators}
        self._client.commit(self._call, {name: _save(name, x) for name, x in entries.items()})


def _set_generators(of_python: Any, of_numpy: Any, of_torch: Any) -> None:
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    torch.set_rng_state(of_torch)


class _ByValue:
    """Stands in a pickle for what only cloudpickle can save, such as a lambda."""

    def __init__(self, value: object) -> None:
        self._data = dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


def _save(name: str, value: object) -> bytes:
    """With torch.save, since pickle's bytes for equal tensors depend on their addresses."""
    try:
        try:
            torch.save(value, file := io.BytesIO(), pickle_protocol=pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError):
            torch.save(_ByValue(value), file := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"cannot commit the state's {name}: {summarize(error)}") from error
    return file.getvalue()


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)
