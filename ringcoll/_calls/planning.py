"""From a call to its plan: a layout for its shapes, and the schedule that suits their size."""

import math
from collections.abc import Sequence
from typing import Any

from ringcoll._algorithms.choose import Chooser, Collective
from ringcoll._algorithms.layout import Shape
from ringcoll._calls.call import Call
from ringcoll._calls.shapes import ANY, Extent
from ringcoll._extension import native
from ringcoll._kernels.kernel import COPY, op_code
from ringcoll._kernels.numpy_work import NumpyLayout, NumpyWork
from ringcoll._kernels.work import Layout, Plan, Tensor, Work, compile_schedule
from ringcoll._ops import Op

# [tensor][rank]
Extents = Sequence[Sequence[Extent]]


class Planner:
    def __init__(self, chooser: Chooser, use_native: bool) -> None:
        self._choose = chooser.choose
        self.position, self.rank, self.ranks = chooser.me, chooser.me.rank, chooser.me.size
        self.use_native = use_native

    def cut(self, call: Call, extents: Extents) -> tuple[list[Tensor], list[Shape]]:
        """Each tensor's cuts, and its result's shape."""
        tensors, shapes, cut = [], [], call.rules.cut
        for index, spec in enumerate(call.specs):
            source, target, shape = cut(spec, self.rank, self.ranks, extents and extents[index])
            tensors.append((call.kernels[index], source, target))
            shapes.append(shape)
        return tensors, shapes

    def plan(self, call: Call, tensors: list[Tensor], extents: Extents, note: bytes) -> Plan:
        options = call.options
        collective = options.collective
        layout = self._layout(tensors, options.op if self.ranks > 1 else None, options.op_code)
        payload: float = layout.payload_bytes
        chunk = layout.longest_chunk
        if collective is _ALL_TO_ALL and len(set(extents[0])) > 1:
            # The ranks' layouts differ: none knows another's payload, and all must choose alike.
            payload, chunk = math.inf, _longest_exchanged(call, extents[0])
        digest = hash((call.digest(), *extents)) if extents else call.digest()
        return self._plan(collective, options.root or 0, layout, payload, chunk, digest, note)

    def plan_within_call(
        self,
        collective: Collective,
        tensors: list[Tensor],
        op: Op | None = None,
        root: int = 0,
        digest: int = 1,
    ) -> Plan:
        """For a transfer of ringcoll's own."""
        layout = self._layout(tensors, op, op_code(op))
        payload = math.inf if collective is Collective.COLLECT else layout.payload_bytes
        return self._plan(collective, root, layout, payload, layout.longest_chunk, digest, b"")

    def bind(self, plan: Plan, inputs: list[Any], outputs: list[Any], name: int = 0) -> Work:
        make: Any = NumpyWork if type(plan.layout) is NumpyLayout else native.bind
        work: Work = make(plan, inputs, outputs, name)
        return work

    def _layout(self, tensors: list[Tensor], op: Op | None, code: int) -> Layout:
        if self.use_native:
            for kernel, _, _ in tensors:
                if op and not kernel.in_c:
                    break
            else:
                return native.Layout(tensors, code if op else COPY)
        return NumpyLayout(tensors, op)

    def _plan(
        self,
        collective: Collective,
        root: int,
        layout: Layout,
        payload: float,
        chunk: int,
        digest: int,
        note: bytes,
    ) -> Plan:
        schedule = self._choose(collective, root, payload, chunk)
        if schedule.compiled is None and self.use_native:
            schedule.compiled = compile_schedule(schedule)
        return tuple.__new__(Plan, (schedule, layout, digest, note))  # Plan(...) is slower


_ALL_TO_ALL = Collective.ALL_TO_ALL


def _longest_exchanged(call: Call, extents: Sequence[Extent]) -> int:
    """The largest chunk that any rank sends, in bytes."""
    shape, axis, lengths, joined = call.specs[0]
    rest = math.prod([n for at, n in enumerate(shape) if n != ANY and at != axis])
    longest = max(map(max, extents)) if joined == axis else max(extents) * max(lengths)
    return int(rest * longest * call.kernels[0].itemsize)
