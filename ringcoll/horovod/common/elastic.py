"""The state of an elastic job: what is committed, and comes back after a reset."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, Protocol

from ringcoll.horovod.common.exceptions import HostsUpdatedInterrupt


class Keeper(Protocol):
    """Keeps commits where they outlive the ranks."""

    def keep(self, entries: dict[str, Any]) -> None: ...

    def hosts_changed(self) -> bool: ...


class State:
    """A subclass defines `save`, `restore` and `sync`. What `save` keeps goes in attributes."""

    _keeper: Keeper | None = None  # set inside the training function of an elastic job

    def __init__(self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object, self._rank = bcast_object, get_rank
        self._reset_callbacks: list[Callable[[], object]] = []

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """They run after each reset, once the committed state is back."""
        self._reset_callbacks += callbacks

    def on_reset(self) -> None:
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def commit(self) -> None:
        """Make this the state that a reset returns to, and check the hosts. All ranks call it."""
        self.save()
        if self._keeper:
            self._keeper.keep(self._entries())
        self.check_host_updates()

    def check_host_updates(self) -> None:
        """Raise HostsUpdatedInterrupt on all ranks if the job should move. All ranks call it."""
        # No rank leaves a broadcast before all have entered it, so it also completes a commit.
        if self._keeper and self._bcast_object(self._rank() == 0 and self._keeper.hosts_changed()):
            raise HostsUpdatedInterrupt

    def save(self) -> None:
        """Keep a copy of the state in this process, for `restore`."""
        raise NotImplementedError

    def restore(self) -> None:
        """Go back to the saved state."""
        raise NotImplementedError

    def sync(self) -> None:
        """Give every rank the state of rank 0."""
        raise NotImplementedError

    def reset(self) -> None:
        """For subclasses: it runs before the reset callbacks."""

    def _entries(self) -> dict[str, Any]:
        """What `restore` needs in a new process."""
        if type(self).save.__module__.startswith("ringcoll."):
            return {}
        # A subclass's own copy may be in any attribute, but not in a live model or optimizer.
        return {
            f"attribute {name}": value
            for name, value in vars(self).items()
            if name not in self._managed() and not hasattr(value, "load_state_dict")
        }

    def _adopt(self, entries: dict[str, Any]) -> None:
        """Take the `_entries` of an earlier process as the saved state."""
        for entry, value in entries.items():
            kind, _, name = entry.partition(" ")
            if kind == "attribute":
                setattr(self, name, value)

    def _managed(self) -> set[str]:
        return {"_keeper", "_bcast_object", "_rank", "_reset_callbacks"}


class ObjectState(State):
    """Each keyword becomes an attribute, whose value is committed."""

    def __init__(
        self, bcast_object: Callable[[Any], Any], get_rank: Callable[[], int], **values: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._saved_state = deepcopy(values)
        self._set(values)

    def save(self) -> None:
        self._saved_state = deepcopy(self._values())

    def restore(self) -> None:
        self._set(deepcopy(self._saved_state))

    def sync(self) -> None:
        self._set(self._bcast_object(self._values()))
        ObjectState.save(self)

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _set(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)

    def _entries(self) -> dict[str, Any]:
        return super()._entries() | {"values": self._saved_state}

    def _adopt(self, entries: dict[str, Any]) -> None:
        super()._adopt(entries)
        self._saved_state = entries["values"]

    def _managed(self) -> set[str]:
        return super()._managed() | {"_saved_state", *self._saved_state}
