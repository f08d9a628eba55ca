"""Sums whose bits do not depend on the number of ranks, or on how the data is cut among them.

Every rank passes its part and gets the result, which has the input's dtype and is rounded once.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, SupportsIndex

from ringcoll._front import core_of
from ringcoll.exact._reductions import reduce_all, reduce_columns

if TYPE_CHECKING:
    from ringcoll._api import Comm

__all__ = ["dot", "mean", "norm", "sum", "vdot"]


def sum(
    x: Any, axis: SupportsIndex | None = None, *, comm: Comm = None, name: str | None = None
) -> Any:
    """The sum of all elements on all ranks. For float64 it is `math.fsum` of the whole.

    Parameters
    ----------
    x : array or tensor
        This rank's part, of any length: float16, bfloat16, float32, float64 or complex.
    axis : int, optional
        The one that is split among the ranks, for a result for each place along the others.
    comm : MPI.Comm or Ring, optional
        The world by default.
    name : str, optional
        For errors and traces. The ranks must agree on it.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `ringcoll.allreduce`.

    Examples
    --------
    On two ranks:

    >>> float(rc.exact.sum([[1e100, 0.25], [0.5, -1e100]][rc.rank()]))
    0.75
    """
    return _reduce("sum", comm, name, axis, x)


def mean(
    x: Any, axis: SupportsIndex | None = None, *, comm: Comm = None, name: str | None = None
) -> Any:
    """The exact sum over the number of its terms on all ranks. With none, it is NaN.

    Parameters
    ----------
    x : array or tensor
        This rank's part, of any length: float16, bfloat16, float32, float64 or complex.
    axis : int, optional
        The one that is split among the ranks, for a result for each place along the others.
    comm : MPI.Comm or Ring, optional
        The world by default.
    name : str, optional
        For errors and traces. The ranks must agree on it.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `ringcoll.allreduce`.

    Examples
    --------
    On two ranks:

    >>> rc.exact.mean([[[1.0, 1e308]], [[2.0, 1e308], [6.0, 1e308]]][rc.rank()], axis=0).tolist()
    [3.0, 1e+308]
    """
    return _reduce("mean", comm, name, axis, x)


def dot(x: Any, y: Any, *, comm: Comm = None, name: str | None = None) -> Any:
    """The exact sum of the products. Each real product is first rounded to the dtype.

    Parameters
    ----------
    x, y : array or tensor
        This rank's parts, of one shape and dtype. They are vectors, of any length.
    comm : MPI.Comm or Ring, optional
        The world by default.
    name : str, optional
        For errors and traces. The ranks must agree on it.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `ringcoll.allreduce`.

    Examples
    --------
    On two ranks:

    >>> complex(rc.exact.dot([1j, 2], [1j, 3]))
    (10+0j)
    """
    return _reduce("dot", comm, name, None, x, y)


def vdot(x: Any, y: Any, *, comm: Comm = None, name: str | None = None) -> Any:
    """As `dot`, but with the complex conjugate of `x`.

    Parameters
    ----------
    x, y : array or tensor
        This rank's parts, of one shape and dtype. They may have any number of axes.
    comm : MPI.Comm or Ring, optional
        The world by default.
    name : str, optional
        For errors and traces. The ranks must agree on it.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `ringcoll.allreduce`.

    Examples
    --------
    On two ranks:

    >>> complex(rc.exact.vdot([1j, 2], [1j, 3]))
    (14+0j)
    """
    return _reduce("vdot", comm, name, None, x, y)


def norm(x: Any, *, comm: Comm = None, name: str | None = None) -> Any:
    """The square root of `vdot(x, x)`, which is real.

    Parameters
    ----------
    x : array or tensor
        This rank's part, of any length: float16, bfloat16, float32, float64 or complex.
    comm : MPI.Comm or Ring, optional
        The world by default.
    name : str, optional
        For errors and traces. The ranks must agree on it.

    Raises
    ------
    TypeError, ValueError, RingError
        As for `ringcoll.allreduce`.

    Examples
    --------
    On two ranks:

    >>> float(rc.exact.norm([3.0 + rc.rank()]))
    5.0
    """
    return _reduce("norm", comm, name, None, x)


def _reduce(
    kind: str, comm: Comm, name: str | None, axis: SupportsIndex | None, *values: Any
) -> Any:
    core = core_of(comm, doing := f"exact.{kind}")
    if axis is None:
        return core.perform(doing, reduce_all, core, kind, name, *values)
    return core.perform(doing, reduce_columns, core, kind, name, *values, axis)
