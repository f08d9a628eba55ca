"""TorchState, and the handlers that save and restore its objects in place."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch

from ringcoll.horovod.common import elastic
from ringcoll.horovod.torch._session import rank
from ringcoll.horovod.torch._state import layout_of, load
from ringcoll.horovod.torch.elastic.sampler import ElasticSampler
from ringcoll.horovod.torch.functions import (
    broadcast_object,
    broadcast_optimizer_state,
    broadcast_parameters,
)


class StateHandler:
    """Looks after `value`. Its other attributes are committed, so `save` keeps its copy there."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def save(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def sync(self) -> None:
        raise NotImplementedError

    def set_value(self, value: Any) -> None:
        self.value = value
        self.save()


class _StateDictHandler(StateHandler):
    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self.save()

    def save(self) -> None:
        self._saved = deepcopy(self.value.state_dict())

    def restore(self) -> None:
        self._load(deepcopy(self._saved))  # the object may keep what it is given, and change it

    def sync(self) -> None:
        self._load(deepcopy(broadcast_object(self.value.state_dict())))

    def _load(self, state: Any) -> None:
        self.value.load_state_dict(state)


class ModelStateHandler(_StateDictHandler):
    def sync(self) -> None:
        broadcast_parameters(self.value.state_dict(), root_rank=0)


class OptimizerStateHandler(_StateDictHandler):
    def sync(self) -> None:
        broadcast_optimizer_state(self.value, root_rank=0)

    def _load(self, state: Any) -> None:
        layout = layout_of(self.value, None)
        load(self.value, state, layout, layout)


class SamplerStateHandler(_StateDictHandler):
    pass


Registry = list[tuple[type, Callable[[Any], StateHandler]]]
_registry: Registry = [
    (torch.nn.Module, ModelStateHandler),
    (torch.optim.Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> Registry:
    """Pairs of a type and its handler's class. The first that fits is used."""
    return _registry


def set_handler_registry(registry: Registry) -> None:
    global _registry
    _registry = registry


def _handler_for(value: Any) -> StateHandler | None:
    for kind, handler in _registry:
        if isinstance(value, kind):
            return handler(value)
    # A copy of a scheduler would drive a copy of the optimizer.
    has_state = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return _StateDictHandler(value) if has_state else None


class ObjectState(elastic.ObjectState):
    """Each keyword becomes an attribute, whose value is committed."""

    def __init__(
        self,
        bcast_object: Callable[[Any], Any] = broadcast_object,
        get_rank: Callable[[], int] = rank,
        **values: Any,
    ) -> None:
        super().__init__(bcast_object, get_rank, **values)


class TorchState(ObjectState):
    """Models, optimizers and other objects with a `state_dict` are restored in place."""

    def __init__(self, model: Any = None, optimizer: Any = None, **values: Any) -> None:
        values = {"model": model, "optimizer": optimizer, **values}
        handlers = {name: each for name, x in values.items() if (each := _handler_for(x))}
        vars(self).update({name: values.pop(name) for name in handlers}, _handlers=handlers)
        super().__init__(**values)

    _handlers: dict[str, StateHandler]

    def __setattr__(self, name: str, value: Any) -> None:
        if handler := vars(self).get("_handlers", {}).get(name):
            handler.set_value(value)
        super().__setattr__(name, value)

    def save(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super().save()

    def restore(self) -> None:
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def sync(self) -> None:
        for _, handler in sorted(self._handlers.items()):
            handler.sync()
            handler.save()
        super().sync()

    def _entries(self) -> dict[str, Any]:
        return super()._entries() | {
            f"object {name}": {key: x for key, x in vars(handler).items() if x is not handler.value}
            for name, handler in self._handlers.items()
        }

    def _adopt(self, entries: dict[str, Any]) -> None:
        super()._adopt(entries)
        for name, handler in self._handlers.items():
            vars(handler).update(entries[f"object {name}"])

    def _managed(self) -> set[str]:
        return super()._managed() | {"_handlers", *self._handlers}
