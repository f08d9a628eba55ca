from collections.abc import Callable
from typing import Any

from ringcoll._elements import Array
from ringcoll._kernels import Work

class Program:
    def __init__(
        self,
        packings: Array,
        types: Array,
        regions: Array,
        segments: Array,
        stages: Array,
        folds: Array,
        order: Array,
        segment_bytes: int,
        payload_bytes: int,
        window: int,
        op: int,
        /,
    ) -> None: ...
    def bind(self, inputs: list[Array], outputs: list[Array], /) -> Work: ...

class Replayer:
    def __init__(
        self,
        perform: Callable[..., Any],
        run: Callable[[Any, Work], bool],
        recover: Callable[[tuple[Any, ...], BaseException | None], Any],
        acquire: Callable[[bool], bool],
        release: Callable[[], None],
        gate: Array,
        /,
    ) -> None: ...
    def call(self, *arguments: Any) -> Any: ...
    def record(
        self,
        arguments: tuple[Any, ...],
        results: object,
        job: object,
        program: Program,
        makers: list[Any],
        /,
    ) -> int: ...
    def forget(self) -> None: ...
    def calls(self) -> int: ...

def instruction_set() -> str: ...
def use_portable_loops(portable: bool, /) -> None: ...
def prefer_huge_pages(start: int, size: int, /) -> None: ...
def admit_torch(tensor: type, parameter: type, exchange: object, /) -> None: ...
def adasum_dots(
    leaves: list[Array], type: int, weights: Array, first: int, span: int, /
) -> tuple[float, float, float]: ...
def adasum_root(
    leaves: list[Array], type: int, weights: Array, span: int, output: Array, /
) -> None: ...
