"""A call's plan, applied to its shapes and its memory. csrc/bind.c is the twin."""

from collections.abc import Callable
from typing import Any

from ringcoll._algorithms.choose import Collective
from ringcoll._calls.adasum import AdasumCall
from ringcoll._calls.buffers import Buffers
from ringcoll._calls.describe import Description
from ringcoll._calls.notes import words_of
from ringcoll._calls.plan import Planner
from ringcoll._calls.shapes import Lengths
from ringcoll._errors import LengthsError
from ringcoll._extension import as_bytes, hash_bytes
from ringcoll._kernels.work import TensorCuts, Work
from ringcoll._ops import Adasum


class Bound:
    """Making one does all that can fail on this rank alone. With no `news`, it takes its own."""

    _adasum: AdasumCall | None = None
    _arriving: Lengths = ()

    def __init__(self, call: Description, planner: Planner, news: bytes | None) -> None:
        self._call, rules, rank, ranks = call, call.rules, planner.me.rank, call.ranks
        self._plan = plan = planner.plan(call.signature)
        function, _, _, name, _ = call.arguments
        news = call.own_news() if news is None else news
        if call.lacks_input:
            call.adopt(news)
        digest = hash_bytes(as_bytes([call.digest(plan.digest)]) + news)
        self.digest = as_bytes([digest, function.tag(name)])

        lengths = words_of(news) if rules.joins else ()  # a row for each rank
        row, tensors, shapes = len(lengths) // ranks, [], []
        if rules.joins and lengths[rank * row :][:row] != words_of(call.own_news()):
            raise ValueError("another thread has changed the call's arguments")
        for index, (x, split) in enumerate(zip(call.inputs, call.splits)):
            if rules.joins:
                self._arriving = lengths[rank if split.cut == split.joined else index :: row]
            shapes.append(split.result_shape(rank, self._arriving))
            cuts = split.cuts(rules, ranks, shapes[-1], self._arriving)
            tensors.append(TensorCuts(plan.kernel(x.element), *cuts))
        for sender, (sent, due) in enumerate(zip(self._arriving, call.options.arriving)):
            if sent != due:
                unit = "elements" if function.form is None else "bytes"
                raise LengthsError(
                    f"rank {sender} sends {sent} {unit} where {due} are expected", [sender]
                )

        self._buffers = buffers = Buffers(call, tensors, shapes, rank)
        self._planner, self._is_shared = planner, call.host_output and call.host_output.is_shared
        # Each rank then writes its own part. Otherwise a host's first rank copies its whole result.
        in_parts = bool(self._is_shared and buffers.writes_in_place)
        longest = None
        if rules.cuts and lengths != lengths[:row] * ranks:
            longest = call.splits[0].longest_exchanged(lengths) * tensors[0].kernel.itemsize
        if plan.op == Adasum:
            self._adasum = AdasumCall(call, tensors, buffers, planner, in_parts)
            self.work = self._adasum.collecting
        else:
            self.work = plan.bind(tensors, buffers.inputs, buffers.outputs, longest, in_parts)

    def finish(self, run: Callable[[Work], None]) -> Any:
        """The result, once `work` is done."""
        if self._adasum:
            self._adasum.finish(run)
        elif self._plan.gives_identity:
            element = self._call.inputs[0].element
            self._buffers.outputs[0].view(element.storage)[...] = self._plan.identity(element)[0]
        if not self._is_shared or self._planner.is_first_on_host:
            self._buffers.write_staged()
        if self._is_shared:  # a barrier, so that no rank reads what another has yet to write
            run(self._planner.within_call(Collective.ALLREDUCE).bind([], [], []))
        result = self._buffers.result()
        return (result, list(self._arriving)) if self._call.options.return_sizes else result
