"""The subclasses of mpi4py's communicators. Nothing here loads NumPy or calls MPI."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Callable
from functools import cache, wraps
from types import BuiltinFunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from ringcoll._transport.mpi.departures import after_leaving
from ringcoll._transport.mpi.library import world_of
from ringcoll.mpi4py._originals import CARRIED, keep_originals

if TYPE_CHECKING:
    from mpi4py import MPI

Comm = TypeVar("Comm", bound="MPI.Comm")

# `Dup`, `Clone` and `Idup` keep the class by themselves.
_DERIVING = (
    *("Split", "Split_type", "Create", "Create_group", "Create_cart", "Sub"),
    *("Create_graph", "Create_dist_graph", "Create_dist_graph_adjacent"),
)
_KINDS = ("Cartcomm", "Graphcomm", "Distgraphcomm", "Topocomm", "Intracomm")
# A communicator's `_ringcoll` while it has no ring: it may yet get one, or it may not.
_UNCONNECTED, _ENDING = SimpleNamespace(call=None), SimpleNamespace(call=None, is_ending=True)


def wrap(comm: Comm) -> Comm:
    """The same communicator, with ringcoll behind the collectives in which every rank waits.

    It waits for no other rank. All ranks must make a given call through a wrapped communicator.
    Those derived from it are wrapped too. It shares the handle of `comm`, so free only one of them.

    Parameters
    ----------
    comm : MPI.Comm
        An intercommunicator comes back as it is.

    Raises
    ------
    TypeError
        If it is not one of mpi4py's communicators.

    Examples
    --------
    On two ranks:

    >>> from mpi4py import MPI
    >>> import ringcoll.mpi4py
    >>> comm = ringcoll.mpi4py.wrap(MPI.COMM_WORLD)
    >>> comm.allreduce(1.5), comm.allreduce([comm.rank])
    (3.0, [0, 1])
    """
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if not (mpi and isinstance(comm, mpi.Comm)):
        raise TypeError(f"wrap takes an mpi4py communicator, not {comm!r}")
    is_intra = isinstance(comm, mpi.Intracomm) or (comm and comm.Is_intra())
    if isinstance(comm, carrier_class()) or not is_intra:
        return comm
    given: Any = type(comm)
    wrapped = _new(class_for(given), comm)
    vars(wrapped).update(getattr(comm, "__dict__", {}))
    return wrapped  # type: ignore[no-any-return]


def wrap_world(mpi: Any) -> None:
    original = world_of(mpi)
    mpi.COMM_WORLD = world = wrap(original)
    world._ringcoll_is_world = True
    # mpi4py pickles the original by its name, and any other handle of the world through that.
    copyreg.pickle(
        mpi.Intracomm,
        lambda comm: (mpi.Intracomm, (world,)) if comm is original else comm.__reduce__(),
    )


class _Unloaded:
    """A carried method, until its first use. A program may yet set NumPy's number of threads."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, comm: object, owner: type) -> Any:
        from ringcoll.mpi4py._methods import load_methods

        for name, method in load_methods().items():
            setattr(carrier_class(), name, method)
        return load_methods()[self._name].__get__(comm, owner)


def _new(cls: Any, comm: Any = None) -> Any:
    """Python insists on the nearest compiled `__new__`. Where that is Comm's, it needs no MPI."""
    base = cls
    while type(base.__new__) is not BuiltinFunctionType or base.__new__.__self__ is not base:
        base = base.__base__
    return base.__new__(cls, comm)


def _reduce(comm: Any) -> Any:
    bare = sys.modules["mpi4py.MPI"].Intracomm
    return "COMM_WORLD" if comm._ringcoll_is_world else (wrap, (bare(comm),))


def _freeing(method: Callable[[Any], None]) -> Callable[[Any], None]:
    """An attribute's callback may make a call, which must not give the communicator a new ring."""
    spares_world = method.__name__ == "free"
    during, after = _ENDING, _UNCONNECTED  # a `__del__` may outlive this module's globals

    @wraps(method)
    def free(comm: Any) -> None:
        try:
            comm._ringcoll = during
            if not (spares_world and comm._ringcoll_is_world):
                method(comm)
        finally:
            comm._ringcoll = after

    return free


@cache
def carrier_class() -> Any:
    """What all kinds of communicator share."""
    base = sys.modules["mpi4py.MPI"].Comm
    members: dict[str, Any] = {
        "__new__": _new,
        "__reduce__": _reduce,
        "_ringcoll": _UNCONNECTED,
        "_ringcoll_is_world": False,
        **{name: _freeing(getattr(base, name)) for name in ("Free", "free", "Disconnect")},
        **{name: _Unloaded(name) for name in CARRIED},
    }
    keep_originals()
    after_leaving.append(_stop_carrying)
    return type("Comm", (base,), members)


def _stop_carrying(_: bool) -> None:
    """The rings have closed, but a `__del__` or a callback of MPI_Finalize may yet make calls."""
    carrier, ending = carrier_class(), _ENDING
    for name in CARRIED:
        delattr(carrier, name)
    # For methods that the program has kept. A property hides each communicator's own value.
    carrier._ringcoll = property(lambda _: ending, lambda *_: None)


@cache
def class_for(given: type) -> type:
    mpi = sys.modules["mpi4py.MPI"]
    kinds = [getattr(mpi, name) for name in _KINDS]
    kind = next((each for each in kinds if issubclass(given, each)), kinds[-1])
    # petsc4py knows a communicator by the module of its class.
    members: dict[str, Any] = {"__module__": given.__module__, "__doc__": given.__doc__}
    if given is mpi.Comm:
        return class_for(kind)
    if given is not kind:  # a program's own subclass, whose methods come first
        return type(given.__name__, (given, class_for(kind)), members)
    members |= {name: _deriving(getattr(kind, name)) for name in _DERIVING if hasattr(kind, name)}
    parents = [class_for(base) for base in kind.__bases__ if base is not mpi.Comm]
    return type(kind.__name__, (*(parents or [carrier_class()]), kind), members)


def _deriving(method: Callable[..., Any]) -> Callable[..., Any]:
    new = sys.modules["mpi4py.MPI"].Comm.__new__

    @wraps(method)
    def derive(*args: Any, **kwargs: Any) -> Any:
        comm = method(*args, **kwargs)
        return new(class_for(comm.__class__), comm)

    return derive
