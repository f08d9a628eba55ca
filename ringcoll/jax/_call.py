"""A call as JAX keeps it in a traced program, and how the core runs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from ringcoll import _api as core
from ringcoll._algorithms.layout import Shape, balanced
from ringcoll._arrays.elements import Array
from ringcoll._ops import Op
from ringcoll._ring import communicator_for

if TYPE_CHECKING:
    from ringcoll._api import Comm

Lengths = tuple[int, ...]  # one for each rank


class Kind(Enum):
    ALLREDUCE = "allreduce"
    REDUCE_SCATTER = "reduce_scatter"
    ALL_GATHER = "all_gather"
    BROADCAST = "broadcast"
    ALL_TO_ALL = "all_to_all"

    def function_name(self, grouped: bool) -> str:
        return f"grouped_{self.value}" if grouped else self.value

    @property
    def arriving(self) -> str:
        """The argument that lists the lengths that arrive."""
        return "recv_sizes" if self is Kind.ALL_TO_ALL else "sizes"


class Chunks(NamedTuple):
    axis: int
    lengths: tuple[Lengths, ...]  # for each leaf


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Call:
    """JAX hashes it, and an MPI communicator has no hash, so calls are compared by identity."""

    kind: Kind
    keys: tuple[str, ...] | None  # the leaves' paths, if it is grouped
    comm: Comm
    name: str | None
    rank: int
    ranks: int
    op: Op
    wide: bool
    root: int
    cut: Chunks | None = None  # of the input, among the ranks
    join: Chunks | None = None  # of the result, from the ranks
    is_transposed: bool = False

    def __repr__(self) -> str:
        return self.function_name if self.name is None else f"{self.function_name} {self.name!r}"

    @property
    def function_name(self) -> str:
        return self.kind.function_name(self.keys is not None)

    def replace(self, **changes: Any) -> Call:
        return dataclasses.replace(self, **changes)

    def of_leaves(self, indices: Sequence[int]) -> Call:
        """The same call on some of its leaves."""
        cut, join = (
            chunks and Chunks(chunks.axis, tuple(chunks.lengths[i] for i in indices))
            for chunks in (self.cut, self.join)
        )
        keys = self.keys and tuple(self.keys[i] for i in indices)
        return self.replace(keys=keys, cut=cut, join=join)

    def result_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        results = [list(shape) for shape in shapes]
        for index, result in enumerate(results):
            if self.cut:
                result[self.cut.axis] = self.cut.lengths[index][self.rank]
            if self.join:
                result[self.join.axis] = sum(self.join.lengths[index])
        return [tuple(result) for result in results]

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        if self.is_transposed and self.kind is Kind.ALL_TO_ALL:
            self._check_arriving()
        try:
            if self.keys is None:
                self._function(inputs[0], out=outputs[0])
            elif self.cut and self._sizes is None:
                for index, (x, out) in enumerate(zip(inputs, outputs)):
                    self.of_leaves([index]).run([x], [out])
            else:
                # With keys, the ranks also compare their trees.
                self._function(dict(zip(self.keys, inputs)), out=dict(zip(self.keys, outputs)))
        except ValueError as error:
            if self.join and "but the result has" in str(error):
                raise self._wrong_lengths() from error
            raise

    @cached_property
    def _sizes(self) -> Lengths | str | None:
        """None if no one `sizes` cuts all the leaves, as in the gradient of an uneven gather."""
        assert self.cut
        distinct = set(self.cut.lengths)
        if all(lengths == balanced(sum(lengths), self.ranks) for lengths in distinct):
            return "balanced"
        return distinct.pop() if len(distinct) == 1 else None

    @cached_property
    def _function(self) -> partial[Any]:
        options: dict[str, Any] = {"comm": self.comm, "name": self.name}
        if self.kind in (Kind.ALLREDUCE, Kind.REDUCE_SCATTER):
            options |= {"op": self.op, "wide": self.wide}
        if self.kind is Kind.BROADCAST:
            options["root"] = self.root
        if self.cut:
            options |= {"axis": self.cut.axis, "sizes": self._sizes}
        if self.join:
            options["concat_axis" if self.cut else "axis"] = self.join.axis
        return partial(getattr(core, self.function_name), **options)

    def _check_arriving(self) -> None:
        """The forward pass checked only the sum of the lengths that arrived. If they were wrong,
        gradients would go back to the wrong ranks."""
        assert self.cut and self.join
        if self.cut.axis == self.join.axis:
            arriving = core.all_to_all(self.cut.lengths[0], comm=self.comm, name=self.name)
            if tuple(arriving) != self.join.lengths[0]:
                ring = communicator_for(self.comm, self.function_name)
                raise ring.refuse(self._wrong_lengths(), self.function_name)

    def _wrong_lengths(self) -> ValueError:
        return ValueError(
            f"the lengths that arrive in {self} are not those that JAX was told to expect: "
            f"list them in {self.kind.arriving}=, one per rank"
        )


@contextmanager
def refusing(comm: Comm, doing: str) -> Iterator[None]:
    """An error here is found before the call runs, so the other ranks must be told of it."""
    try:
        yield
    except Exception as error:
        jax.effects_barrier()
        communicator_for(comm, doing).refuse(error, doing)
        raise
