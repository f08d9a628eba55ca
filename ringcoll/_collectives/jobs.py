"""A ring's bounded cache of compiled plans."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ringcoll import _plan
from ringcoll._collectives.agreement import digest, without_lengths
from ringcoll._collectives.arguments import Call, Description
from ringcoll._collectives.planning import Lengths, Plan, is_adasum, make_plan
from ringcoll._elements import Element
from ringcoll._kernels import Program, compile_program
from ringcoll._link import Job
from ringcoll._ops import Op

_BUDGET_BYTES = 8 << 20
# The Python objects around the tables, measured roughly with tracemalloc.
_ENTRY_BYTES, _TENSOR_BYTES, _STAGE_BYTES = 4096, 512, 192


def label_of(collective: str, name: object) -> str:
    return collective if name is None else f"{collective} {name!r}"


class Compiled(NamedTuple):
    plan: Plan
    program: Program
    digest: bytes

    def job(self, collective: str, name: str | None = None) -> Job:
        named = self.digest if name is None else digest((self.digest, name))
        return Job(named, self.plan.schedule, label_of(collective, name))


class JobCache:
    """When it is full it starts again: a program's steady calls are back within one step."""

    def __init__(self, seat: _plan.Seat, use_native: bool, on_clear: Callable[[], None]) -> None:
        self.seat = seat
        self.use_native = use_native
        self._on_clear = on_clear
        self._entries: dict[Hashable, Compiled] = {}
        self._bytes = 0

    def for_call(self, call: Call, lengths: Lengths | None = None) -> Compiled:
        description = call.description
        key = (description, call.op, lengths)
        if found := self._entries.get(key):
            return found
        elements = call.elements
        plan = make_plan(description, elements, self.seat, lengths)
        op = None if is_adasum(description, self.seat) or len(self.seat.order) == 1 else call.op
        agreed_on = without_lengths(description) if lengths else description
        return self._add(key, plan, elements, op, agreed_on)

    def for_completion(
        self, description: Description, elements: Sequence[Element], plan: Plan
    ) -> Compiled:
        """The all-gather that ends an Adasum allreduce."""
        key = ("completion", description)
        if found := self._entries.get(key):
            return found
        plan = plan._replace(schedule=_plan.all_gather_in_place(self.seat, plan.cut))
        return self._add(key, plan, elements, None, key)

    def charge(self, size: int) -> None:
        """Count memory that goes when the cache is cleared."""
        self._bytes += size
        if self._bytes > _BUDGET_BYTES:
            self.clear()

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0
        self._on_clear()

    def _add(
        self,
        key: Hashable,
        plan: Plan,
        elements: Sequence[Element],
        op: Op | None,
        agreed_on: object,
    ) -> Compiled:
        schedule = plan.schedule
        size = _ENTRY_BYTES + schedule.regions.nbytes + len(elements) * _TENSOR_BYTES
        size += (len(schedule.stages) + len(schedule.folds)) * _STAGE_BYTES
        # A single huge plan must not empty the cache on every call.
        self.charge(min(size, _BUDGET_BYTES // 2))
        program = compile_program(schedule, elements, op, self.use_native)
        self._entries[key] = Compiled(plan, program, digest(agreed_on))
        return self._entries[key]
