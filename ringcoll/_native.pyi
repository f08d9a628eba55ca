from collections.abc import Callable
from typing import Any

from ringcoll._arrays.elements import Array
from ringcoll._kernels.work import Choose, TensorCuts
from ringcoll._kernels.work import Work as AnyWork

class Schedule:
    def __init__(
        self,
        steps: list[Any],
        walk: tuple[tuple[int, int], ...],
        window: int,
        ranks: int,
        segment_bytes: int,
        folds: bool,
        sends_payload: bool,
        unsent_chunk: int,
    ) -> None: ...

Work: Callable[[list[TensorCuts], int, list[Any], list[Any], Choose], AnyWork]

class Mapping:
    def __init__(self, file: int, size: int, /) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class SharedMemory:
    """Ranks are numbered within the host."""

    mapping: Mapping
    share_bytes: int
    calls: int
    messages: int
    sent_bytes: int
    waited_seconds: float
    transferring: bool
    methods: int  # a bit for each that it may use
    keeps_segments: bool
    def __init__(
        self,
        mapping: Mapping,
        rank: int,
        ranks: int,
        fold_bytes: int,
        buffer_bytes: int,
        segment_bytes: int,
        spins: int,
        probe: tuple[int, int, int, int],
        idle: Callable[[float, int], None],
        cannot_read: Callable[[int, int], None],
    ) -> None: ...
    def run(self, digest: bytes, note: bytes, work: AnyWork, /) -> bool: ...
    def open(self, digest: bytes, note: bytes, payload_bytes: int, /) -> bool: ...
    def next_payload_start(self, payload_bytes: int, /) -> int: ...
    def notes(self) -> list[bytes]: ...
    def tags(self) -> list[int]: ...
    def try_send(self, message: memoryview, targets: tuple[int, ...], /) -> int | None:
        """None, or the rank to wait for."""
    def try_receive(self, source: int, landing: int, /) -> memoryview | None: ...
    def try_release(self, source: int, /) -> bool: ...
    def set_running(self, running: bool, /) -> None:
        """Shared arrays are unmapped only between calls."""
    def set_pids(self, pids: tuple[int, ...], /) -> None: ...
    def calls_with(self, method: int, /) -> int: ...
    def add_array(self, number: int, mapping: Mapping, /) -> None: ...
    def drop_array(self, number: int, /) -> None: ...
    def close(self) -> None: ...

# The twin of _calls/dispatcher.py.
Dispatcher: Callable[..., Any]

def mpi4py_methods(
    constants: tuple[Any, ...], names: tuple[str, ...], rows: dict[str, tuple[Any, ...]], /
) -> dict[str, Any]: ...
def read_blocks(row: memoryview, start: int, ranks: list[int], starts: memoryview, /) -> int: ...
def share_bytes(ranks: int, fold_bytes: int, buffer_bytes: int, segment_bytes: int, /) -> int: ...
def read_word_of_process(pid: int, address: int, /) -> int: ...
def anonymous_file(name: str, /) -> int: ...
def hash_bytes(data: bytes, /) -> int: ...
def instruction_set() -> str: ...
def use_loops(instruction_set: str | None, /) -> bool:
    """None asks for the best. False if the processor lacks it."""

def prefer_huge_pages(start: int, size: int, /) -> None: ...
def admit_torch(**what_to_ask: object) -> None: ...
def exact_add(
    sums: Array, x: Array, y: Array | None, type: int, sign: int, /
) -> tuple[int, int]: ...
def exact_round(
    sums: Array, low: int, high: int, out: Array, type: int, divisor: int, /
) -> None: ...
def adasum_dots(
    leaves: list[Array], type: int, weights: Array, first: int, span: int, /
) -> tuple[float, float, float]: ...
def adasum_root(
    leaves: list[Array], type: int, weights: Array, span: int, output: Array, /
) -> None: ...
