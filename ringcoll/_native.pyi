from collections.abc import Callable
from typing import Any

from ringcoll._elements import Array
from ringcoll._kernels import Work as AnyWork

class Work(AnyWork): ...  # type: ignore[misc]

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

class SharedMemory:
    """Ranks are numbered within the host."""

    def __init__(
        self,
        file: int,
        rank: int,
        ranks: int,
        ride_bytes: int,
        segment_bytes: int,
        spins: int,
        alert_seconds: float,
        idle: Callable[[float, int], None],
        /,
    ) -> None: ...
    def run(self, job: tuple[bytes, Any, str], work: Work, /) -> bool: ...
    def open(self, digest: bytes, label: str, payload_bytes: int, /) -> bool: ...
    def next_payloads(self, payload_bytes: int, /) -> memoryview: ...
    def try_receive(self, source: int, /) -> memoryview | None: ...
    def release(self, source: int, /) -> None: ...
    def try_reserve(self) -> memoryview | None: ...
    def slowest_reader(self) -> int: ...
    def send(self, target: int, size: int, /) -> None: ...
    def activity(self) -> tuple[int, str, bool]: ...
    def traffic(self) -> tuple[int, int]: ...
    def unmap(self) -> None: ...

class Replayer:
    def __init__(
        self,
        perform: Callable[..., Any],
        run: Callable[[Any, AnyWork], bool],
        recover: Callable[[tuple[Any, ...], BaseException | None], Any],
        gate: Array,
        queued: object,
        shared: SharedMemory | None,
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

def share_bytes(ride_bytes: int, segment_bytes: int, /) -> int: ...
def instruction_set() -> str: ...
def use_portable_loops(portable: bool, /) -> None: ...
def prefer_huge_pages(start: int, size: int, /) -> None: ...
def admit_torch(
    tensor: type, parameter: type, exchange: object, hides: object, marks: object, /
) -> None: ...
def adasum_dots(
    leaves: list[Array], type: int, weights: Array, first: int, span: int, /
) -> tuple[float, float, float]: ...
def adasum_root(
    leaves: list[Array], type: int, weights: Array, span: int, output: Array, /
) -> None: ...
