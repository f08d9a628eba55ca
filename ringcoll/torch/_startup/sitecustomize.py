"""Under `ringcoll torchrun` and `ringcoll exec`, Python runs this as it starts.

It waits for torch to be imported. Any Python may run it, so it loads neither torch nor ringcoll.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from typing import Any

_C10D = "torch.distributed.distributed_c10d"
_REPLACED = ("_new_process_group_helper", "_set_pg_timeout")
_STORE_PORT = "_RINGCOLL_STORE_PORT"  # set until a process of the rank has imported torch
_STORE_IS_SERVED = "TORCHELASTIC_USE_AGENT_STORE"


class _Finder:
    """Leaves the finding to the others, and adapts the module once it has run."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != _C10D:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        run = spec.loader.exec_module

        def run_and_adapt(c10d: Any) -> None:
            run(c10d)
            for function in vars(c10d).keys() & _REPLACED:
                setattr(c10d, function, _replacement(function, getattr(c10d, function)))
            if (port := os.environ.pop(_STORE_PORT, None)) and os.environ["RANK"] == "0":
                _serve_store(int(port))

        spec.loader.exec_module = run_and_adapt
        return spec


class _NoMpiLibrary(ImportError, RuntimeError):
    pass


class _MpiFinder:
    """mpi4py comes with ringcoll, and raises RuntimeError if there is no MPI library. Lightning,
    for one, tries it wherever it is installed, and goes on only after an ImportError."""

    def find_spec(self, name: str, *where: Any) -> Any:
        if name != "mpi4py.MPI":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        try:
            return next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        except RuntimeError as error:
            raise _NoMpiLibrary(str(error)) from None


def _replacement(name: str, original: Any) -> Any:
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        try:
            from ringcoll.torch import _as_gloo  # which fails while torch is half imported
        except ImportError as error:  # this Python is another environment's, or its torch is old
            print(f"ringcoll: {sys.executable} stays on Gloo: {error}", file=sys.stderr)
            return original(*args, **kwargs)
        return getattr(_as_gloo, name.lstrip("_"))(original, *args, **kwargs)

    return replacement


def _serve_store(port: int) -> None:
    """Like the store of torchrun's agent, it is there before any group and outlives them all."""
    from torch.distributed import TCPStore

    # Or torch would take another job's server on this port for ours.
    os.environ[_STORE_IS_SERVED] = "False"
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, multi_tenant=True)
    os.environ[_STORE_IS_SERVED] = "True"
    # The other ranks may need it while this one waits in MPI_Finalize, after Python has shut down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))


def _run_hidden_sitecustomize() -> None:
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    if (spec := PathFinder.find_spec(__name__)) and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path[:0] = _Finder(), _MpiFinder()
    if _STORE_PORT in os.environ:
        os.environ[_STORE_IS_SERVED] = "True"
    _run_hidden_sitecustomize()
