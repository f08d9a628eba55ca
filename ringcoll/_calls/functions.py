"""The public functions, as the core knows them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ringcoll._algorithms.choose import Collective
from ringcoll._extension import hash_text

# The low bits of a tag hold the form, and the upper half of that may number an op. As in plans.h.
FORM_BITS, OP_BITS = 0xFF, 0xF0


@dataclass(frozen=True, eq=False, slots=True)
class Function:
    """With no collective, the call only carries a Refusal.

    One with a `form` stands in for the mpi4py method of its name. Ranks that disagree on such a
    call all get NotImplemented in place of an error, unless all have form 0 or their ops differ.
    """

    name: str
    collective: Collective | None
    grouped: bool = False
    form: int | None = None

    def tag(self, name: str | None = None) -> int:
        """The second word of a call's digest."""
        if self.form is not None:
            return hash_text(self.name) & ~FORM_BITS | self.form
        return 0 if name is None else hash_text(name)

    def leaves_to_mpi(self, tags: Sequence[int]) -> bool:
        """Given every rank's, after a disagreement."""
        methods = {tag & ~FORM_BITS for tag in tags}
        is_one_call = len(methods) == 1 and len({tag & OP_BITS for tag in tags} - {0}) < 2
        return self.form is not None and is_one_call and any(tag & FORM_BITS for tag in tags)

    def label(self, name: object) -> str:
        """A call of it, as messages name it."""
        return self.name if name is None else f"{self.name} {name!r}"


ALLREDUCE = Function("allreduce", Collective.ALLREDUCE)
REDUCE_SCATTER = Function("reduce_scatter", Collective.REDUCE_SCATTER)
ALL_GATHER = Function("all_gather", Collective.ALL_GATHER)
BROADCAST = Function("broadcast", Collective.BROADCAST)
ALL_TO_ALL = Function("all_to_all", Collective.ALL_TO_ALL)
REDUCE = Function("reduce", Collective.REDUCE)
GATHER = Function("gather", Collective.GATHER)
SCATTER = Function("scatter", Collective.SCATTER)
SCAN = Function("scan", Collective.SCAN)
GROUPED_ALLREDUCE = Function("grouped_allreduce", Collective.ALLREDUCE, grouped=True)
GROUPED_REDUCE_SCATTER = Function("grouped_reduce_scatter", Collective.REDUCE_SCATTER, grouped=True)
GROUPED_ALL_GATHER = Function("grouped_all_gather", Collective.ALL_GATHER, grouped=True)
GROUPED_BROADCAST = Function("grouped_broadcast", Collective.BROADCAST, grouped=True)
# An allreduce of no tensors.
BARRIER = Function("barrier", Collective.ALLREDUCE, grouped=True)
# The exchanges in which the ranks set up a shared array.
EMPTY = Function("empty", Collective.ALL_GATHER)
SHARE = Function("share", Collective.ALL_GATHER)
