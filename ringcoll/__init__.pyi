"""The public names, with the type of each call's result."""

# To the checker, ArrayLike includes Python's numbers, which earlier overloads give as they are.
# mypy: disable-error-code="overload-overlap"

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import (
    Any,
    Literal,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ringcoll import exact as exact
from ringcoll._api import Comm, OpLike, Sizes
from ringcoll._api import barrier as barrier
from ringcoll._api import empty as empty
from ringcoll._api import rank as rank
from ringcoll._api import reset as reset
from ringcoll._api import size as size
from ringcoll._api import stats as stats
from ringcoll._errors import MismatchError as MismatchError
from ringcoll._errors import PeerError as PeerError
from ringcoll._errors import RingError as RingError
from ringcoll._errors import RingTimeoutError as RingTimeoutError
from ringcoll._ops import Adasum as Adasum
from ringcoll._ops import Average as Average
from ringcoll._ops import AverageOp
from ringcoll._ops import Max as Max
from ringcoll._ops import Min as Min
from ringcoll._ops import Product as Product
from ringcoll._ops import Sum as Sum
from ringcoll._ring import Ring as Ring

__version__: str

class _Tensor(Protocol):
    """Not torch's own class, which would be Any and match everything where torch is missing."""

    def data_ptr(self) -> int: ...

_Data: TypeAlias = ArrayLike | _Tensor
_Arrays: TypeAlias = NDArray[Any] | _Tensor | Sequence[_Arrays] | Mapping[Any, _Arrays]
_Mean: TypeAlias = AverageOp | Literal["average", "mean", "avg"]
_Scalar = TypeVar("_Scalar", bound=np.generic)
_Number = TypeVar("_Number", int, float, complex)
_Value = TypeVar("_Value", bound=complex | str | bytes)
_Out = TypeVar("_Out", bound=NDArray[Any] | _Tensor)
_Group = TypeVar("_Group")
_ArrayGroup = TypeVar("_ArrayGroup", bound=_Arrays)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

class _Call(TypedDict, total=False):
    comm: Comm
    name: str | None

class _Wide(_Call, total=False):
    wide: bool

class _Reduce(_Wide, total=False):
    op: OpLike

class _Scan(_Reduce, total=False):
    exclusive: bool

class _ReduceScatter(_Reduce, total=False):
    sizes: Sizes

class _AllToAll(_Call, total=False):
    sizes: Sizes
    concat_axis: int | None

class _Gather(_Call, total=False):
    axis: int

class _Scatter(_Gather, total=False):
    sizes: Sizes

@overload
def allreduce(x: _Data, *, out: _Out, **options: Unpack[_Reduce]) -> _Out: ...
@overload
def allreduce(
    x: NDArray[_Scalar], *, out: None = None, **options: Unpack[_Reduce]
) -> NDArray[_Scalar]: ...
@overload
def allreduce(x: _Tensor, *, out: None = None, **options: Unpack[_Reduce]) -> Tensor: ...
@overload
def allreduce(x: _Scalar, *, out: None = None, **options: Unpack[_Reduce]) -> _Scalar: ...
@overload
def allreduce(x: float, *, op: _Mean, out: None = None, **options: Unpack[_Wide]) -> float: ...
@overload
def allreduce(x: _Number, *, out: None = None, **options: Unpack[_Reduce]) -> _Number: ...
@overload
def allreduce(x: tuple[float, float], *, out: None = None, **options: Unpack[_Reduce]) -> Any: ...
@overload
def allreduce(x: ArrayLike, *, out: None = None, **options: Unpack[_Reduce]) -> NDArray[Any]: ...
@overload
def reduce(x: _Data, root: int = 0, *, out: _Out, **options: Unpack[_Reduce]) -> _Out | None: ...
@overload
def reduce(
    x: NDArray[_Scalar], root: int = 0, *, out: None = None, **options: Unpack[_Reduce]
) -> NDArray[_Scalar] | None: ...
@overload
def reduce(
    x: _Tensor, root: int = 0, *, out: None = None, **options: Unpack[_Reduce]
) -> Tensor | None: ...
@overload
def reduce(
    x: _Scalar, root: int = 0, *, out: None = None, **options: Unpack[_Reduce]
) -> _Scalar | None: ...
@overload
def reduce(
    x: float, root: int = 0, *, op: _Mean, out: None = None, **options: Unpack[_Wide]
) -> float | None: ...
@overload
def reduce(
    x: _Number, root: int = 0, *, out: None = None, **options: Unpack[_Reduce]
) -> _Number | None: ...
@overload
def reduce(
    x: tuple[float, float], root: int = 0, *, out: None = None, **options: Unpack[_Reduce]
) -> Any: ...
@overload
def reduce(
    x: ArrayLike, root: int = 0, *, out: None = None, **options: Unpack[_Reduce]
) -> NDArray[Any] | None: ...
@overload
def scan(x: _Data, *, out: _Out, **options: Unpack[_Scan]) -> _Out: ...
@overload
def scan(
    x: NDArray[_Scalar], *, out: None = None, **options: Unpack[_Scan]
) -> NDArray[_Scalar]: ...
@overload
def scan(x: _Tensor, *, out: None = None, **options: Unpack[_Scan]) -> Tensor: ...
@overload
def scan(x: _Scalar, *, out: None = None, **options: Unpack[_Scan]) -> _Scalar: ...
@overload
def scan(x: _Number, *, out: None = None, **options: Unpack[_Scan]) -> _Number: ...
@overload
def scan(x: tuple[float, float], *, out: None = None, **options: Unpack[_Scan]) -> Any: ...
@overload
def scan(x: ArrayLike, *, out: None = None, **options: Unpack[_Scan]) -> NDArray[Any]: ...
@overload
def reduce_scatter(
    x: _Data, axis: int = 0, *, out: _Out, **options: Unpack[_ReduceScatter]
) -> _Out: ...
@overload
def reduce_scatter(
    x: NDArray[_Scalar], axis: int = 0, *, out: None = None, **options: Unpack[_ReduceScatter]
) -> NDArray[_Scalar]: ...
@overload
def reduce_scatter(
    x: _Tensor, axis: int = 0, *, out: None = None, **options: Unpack[_ReduceScatter]
) -> Tensor: ...
@overload
def reduce_scatter(
    x: ArrayLike, axis: int = 0, *, out: None = None, **options: Unpack[_ReduceScatter]
) -> NDArray[Any]: ...
@overload
def all_gather(
    x: _Data,
    axis: int = 0,
    *,
    out: _Out,
    return_sizes: Literal[False] = False,
    **options: Unpack[_Call],
) -> _Out: ...
@overload
def all_gather(
    x: NDArray[_Scalar],
    axis: int = 0,
    *,
    out: None = None,
    return_sizes: Literal[False] = False,
    **options: Unpack[_Call],
) -> NDArray[_Scalar]: ...
@overload
def all_gather(
    x: _Tensor,
    axis: int = 0,
    *,
    out: None = None,
    return_sizes: Literal[False] = False,
    **options: Unpack[_Call],
) -> Tensor: ...
@overload
def all_gather(
    x: ArrayLike,
    axis: int = 0,
    *,
    out: None = None,
    return_sizes: Literal[False] = False,
    **options: Unpack[_Call],
) -> NDArray[Any]: ...
@overload
def all_gather(
    x: _Data, axis: int = 0, *, out: _Out, return_sizes: Literal[True], **options: Unpack[_Call]
) -> tuple[_Out, list[int]]: ...
@overload
def all_gather(
    x: NDArray[_Scalar],
    axis: int = 0,
    *,
    out: None = None,
    return_sizes: Literal[True],
    **options: Unpack[_Call],
) -> tuple[NDArray[_Scalar], list[int]]: ...
@overload
def all_gather(
    x: _Tensor,
    axis: int = 0,
    *,
    out: None = None,
    return_sizes: Literal[True],
    **options: Unpack[_Call],
) -> tuple[Tensor, list[int]]: ...
@overload
def all_gather(
    x: ArrayLike,
    axis: int = 0,
    *,
    out: None = None,
    return_sizes: Literal[True],
    **options: Unpack[_Call],
) -> tuple[NDArray[Any], list[int]]: ...
@overload
def all_gather(
    x: _Data, axis: int = 0, *, out: Any = None, return_sizes: bool, **options: Unpack[_Call]
) -> Any: ...
@overload
def broadcast(x: _Data | None, root: int = 0, *, out: _Out, **options: Unpack[_Call]) -> _Out: ...
@overload
def broadcast(
    x: NDArray[_Scalar], root: int = 0, *, out: None = None, **options: Unpack[_Call]
) -> NDArray[_Scalar]: ...
@overload
def broadcast(
    x: _Tensor, root: int = 0, *, out: None = None, **options: Unpack[_Call]
) -> Tensor: ...
@overload
def broadcast(
    x: _Scalar, root: int = 0, *, out: None = None, **options: Unpack[_Call]
) -> _Scalar: ...
@overload
def broadcast(
    x: _Value, root: int = 0, *, out: None = None, **options: Unpack[_Call]
) -> _Value: ...
@overload
def broadcast(x: None, root: int = 0, *, out: None = None, **options: Unpack[_Call]) -> Any: ...
@overload
def broadcast(
    x: ArrayLike, root: int = 0, *, out: None = None, **options: Unpack[_Call]
) -> NDArray[Any]: ...
@overload
def all_to_all(x: _Data, axis: int = 0, *, out: _Out, **options: Unpack[_AllToAll]) -> _Out: ...
@overload
def all_to_all(
    x: NDArray[_Scalar], axis: int = 0, *, out: None = None, **options: Unpack[_AllToAll]
) -> NDArray[_Scalar]: ...
@overload
def all_to_all(
    x: _Tensor, axis: int = 0, *, out: None = None, **options: Unpack[_AllToAll]
) -> Tensor: ...
@overload
def all_to_all(
    x: ArrayLike, axis: int = 0, *, out: None = None, **options: Unpack[_AllToAll]
) -> NDArray[Any]: ...
@overload
def gather(x: _Data, root: int = 0, *, out: _Out, **options: Unpack[_Gather]) -> _Out | None: ...
@overload
def gather(
    x: NDArray[_Scalar], root: int = 0, *, out: None = None, **options: Unpack[_Gather]
) -> NDArray[_Scalar] | None: ...
@overload
def gather(
    x: _Tensor, root: int = 0, *, out: None = None, **options: Unpack[_Gather]
) -> Tensor | None: ...
@overload
def gather(
    x: ArrayLike, root: int = 0, *, out: None = None, **options: Unpack[_Gather]
) -> NDArray[Any] | None: ...
@overload
def scatter(x: _Data | None, root: int = 0, *, out: _Out, **options: Unpack[_Scatter]) -> _Out: ...
@overload
def scatter(
    x: NDArray[_Scalar], root: int = 0, *, out: None = None, **options: Unpack[_Scatter]
) -> NDArray[_Scalar]: ...
@overload
def scatter(
    x: _Tensor, root: int = 0, *, out: None = None, **options: Unpack[_Scatter]
) -> Tensor: ...
@overload
def scatter(x: None, root: int = 0, *, out: None = None, **options: Unpack[_Scatter]) -> Any: ...
@overload
def scatter(
    x: ArrayLike, root: int = 0, *, out: None = None, **options: Unpack[_Scatter]
) -> NDArray[Any]: ...
def grouped_allreduce(xs: _Group, *, out: Any = None, **options: Unpack[_Reduce]) -> _Group: ...
def grouped_reduce_scatter(
    xs: _Group, axis: int = 0, *, out: Any = None, **options: Unpack[_ReduceScatter]
) -> _Group: ...
def grouped_broadcast(
    xs: _Group, root: int = 0, *, out: Any = None, **options: Unpack[_Call]
) -> _Group: ...
@overload
def grouped_all_gather(
    xs: _ArrayGroup, axis: int = 0, *, out: Any = None, **options: Unpack[_Call]
) -> _ArrayGroup: ...
@overload
def grouped_all_gather(
    xs: object, axis: int = 0, *, out: Any = None, **options: Unpack[_Call]
) -> Any: ...
def submit(
    collective: Callable[_Arguments, _Result],
    /,
    *args: _Arguments.args,
    **kwargs: _Arguments.kwargs,
) -> Future[_Result]: ...
