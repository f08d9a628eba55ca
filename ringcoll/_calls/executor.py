"""The steps that all ranks go through together in one call."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._arrays.elements import Array, element_of
from ringcoll._arrays.torch_tensors import RequiresGrad
from ringcoll._calls.adasum import Adasum
from ringcoll._calls.agreement import (
    Claim,
    Refusal,
    blame_minority,
    judge,
    note_of,
    python_values_of,
    read_notes,
)
from ringcoll._calls.buffers import Buffers, Recipe
from ringcoll._calls.call import Call
from ringcoll._calls.options import Function
from ringcoll._calls.planning import Extents, Planner
from ringcoll._calls.python_values import Substitute, reconcile
from ringcoll._errors import RingError
from ringcoll._extension import hash_text
from ringcoll._kernels.arithmetic import narrow
from ringcoll._kernels.kernel import kernel_for
from ringcoll._kernels.numpy_work import NumpyLayout
from ringcoll._kernels.work import Work
from ringcoll._ops import identity_of
from ringcoll._runtime.callbacks import TaggedName
from ringcoll._transport.limits import NOTE_BYTES
from ringcoll._transport.transport import Transport

# The result; or an error that has left the ranks in step; and how to repeat the call, if that can
# be done without Python. An error that is raised breaks the ring.
Outcome = tuple[Any, BaseException | None, Recipe | None]
Perform = Callable[[Function, Any, Any, Any, dict[str, Any], bool], Outcome]
# Makes a call a part of the autograd graph, if it has a gradient.
Differentiate = Callable[[Function, Any, Any, Any, dict[str, Any]], Outcome | None]

_TOO_LONG = b"+"  # in place of a note, which then travels by itself
_NO_GRADIENT = (
    "the tensor requires grad, and only allreduce, reduce_scatter and all_gather have "
    "gradients, with Sum or Average and no out=: pass tensor.detach(), or use no_grad()"
)


class Refused(Exception):
    """How a call ends that only carries a Refusal."""


class Executor:
    def __init__(
        self, transport: Transport, planner: Planner, differentiate: Differentiate
    ) -> None:
        self._transport, self._planner = transport, planner
        self._differentiate = differentiate
        self._rank, self._ranks = planner.rank, planner.ranks

    def perform(
        self,
        function: Function,
        x: Any,
        out: Any,
        name: Any,
        given: dict[str, Any],
        opened: bool | Exception,
        substitutes: Mapping[int, Substitute] | None = None,
    ) -> Outcome:
        """`opened` means that a cached plan has been tried, and the digests differed. An exception
        in its place was met on the way to that."""
        transport = self._transport
        transport.monitor.check_usable()
        if function.collective is None:
            self._tell(x, name)
            return None, Refused(), None
        attempt = None
        try:
            if isinstance(opened, Exception):
                raise opened
            ranks = self._rank, self._ranks
            call = Call(function, x, out, name, given.copy(), *ranks, substitutes or {})
            note = note_of(call)
            short_note = note if len(note) <= NOTE_BYTES else _TOO_LONG
            if call.is_exact and not (opened or call.rules.lengths_vary or call.lacks_input):
                attempt = self._prepare(call, (), short_note)
        except RequiresGrad:
            outcome = self._differentiate(function, x, out, name, given)
            return outcome or self._refuse(TypeError(_NO_GRADIENT), function, name)
        except Exception as error:
            if opened is True:  # a signal handler has raised, or a thread changed the arguments
                raise
            return self._refuse(error, function, name)
        if attempt:
            if outcome := attempt():
                return outcome
        elif not opened:
            transport.dissent(short_note)

        # If the ranks differ only in what their notes tell, they now know enough to try again.
        if all(notes := transport.notes()):
            news = read_notes(self.share(note) if _TOO_LONG in notes else notes)
            if news is not None:
                try:
                    if call.rules.only_root_reads:
                        call.adopt(news[call.options.root or 0])
                    extents = tuple(zip(*news)) if call.rules.lengths_vary else ()
                    attempt = self._prepare(call, extents, short_note)
                except Exception as error:
                    return self._refuse(error, function, name)
                if outcome := attempt():
                    return outcome

        # So they do if they differ only in the types or sizes of Python's values.
        answers = self._trade(Claim.of(call), name)
        if substitutes is None and (values := python_values_of(answers)):
            try:
                substitutes = reconcile(values, call.options, self._planner.position)
            except Exception as error:
                return self._refuse(error, function, name)
            return *self.perform(function, x, out, name, given, False, substitutes)[:2], None
        if verdict := judge(answers):
            return None, verdict, None
        raise _out_of_step()

    def share(self, value: object) -> list[Any]:
        """Every rank's `value`."""
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = self._gather(np.array([own.size], np.int64), (1,) * self._ranks)
        pickles = self._gather(own, tuple(sizes.tolist()))
        return [pickle.loads(each.data) for each in np.split(pickles, sizes.cumsum()[:-1])]

    def _prepare(self, call: Call, extents: Extents, note: bytes) -> Callable[[], Outcome | None]:
        """Do all that can fail on this rank alone. What it returns gives None if the digests
        differ, and nothing has then been written."""
        planner, options = self._planner, call.options
        tensors, shapes = planner.cut(call, extents)
        buffers = Buffers(call, tensors, shapes, self._rank)
        name = 0 if call.name is None else hash_text(call.name)
        adasum = Adasum(call, tensors, buffers, planner, name) if options.is_adasum else None
        if adasum:
            work = adasum.collecting
        else:
            plan = planner.plan(call, tensors, extents, note)
            work = planner.bind(plan, buffers.inputs, buffers.outputs, name)

        def attempt() -> Outcome | None:
            if not self._transport.run(work):
                return None
            if adasum:
                adasum.finish(self._run_agreed)
            elif options.collective is _EXCLUSIVE_SCAN and not self._rank:
                _fill_with_identity(call, buffers.outputs[0])
            elif type(work.plan.layout) is not NumpyLayout:
                return buffers.result(), None, buffers.recipe(work.plan)
            return buffers.result(), None, None

        return attempt

    def _refuse(self, error: Exception, function: Function, name: Any) -> Outcome:
        self._tell(Refusal.because(error, function.label(name)), name)
        return None, error, None

    def _tell(self, refusal: Refusal, name: Any) -> None:
        """Tell the other ranks why this one cannot take part."""
        self._transport.dissent(b"")
        self._trade(refusal, name)

    def _trade(self, answer: Claim | Refusal, name: Any) -> Sequence[Any]:
        """Every rank's answer. If they come from different callbacks, then the ranks have made
        their calls in different orders, and later ones would pair wrongly too."""
        origin = name.tag if isinstance(name, TaggedName) else "outside any done-callback"
        facts, answers = zip(*self.share(((f"made this call {origin}",), answer)))
        if error := blame_minority(facts, "a callback's call is out of order"):
            raise error
        return answers

    def _gather(self, own: Array, lengths: tuple[int, ...]) -> Array:
        kernel = kernel_for(element_of(own.dtype), None, wide=False)
        tensor = kernel, (1, (own.size,), 1), (1, lengths, 1)
        plan = self._planner.plan_within_call(Collective.ALL_GATHER, [tensor])
        gathered = np.empty(sum(lengths), own.dtype)
        self._run_agreed(self._planner.bind(plan, [own], [gathered]))
        return gathered

    def _run_agreed(self, work: Work) -> None:
        if not self._transport.run(work):
            raise _out_of_step()


_EXCLUSIVE_SCAN = Collective.EXCLUSIVE_SCAN


def _fill_with_identity(call: Call, output: Array) -> None:
    op, element = call.options.op, call.inputs[0].element
    assert op
    if element.is_half:
        identity = narrow(np.array([identity_of(op, np.dtype("f"))], "f"), element)[0]
    else:
        identity = identity_of(op, element.storage)
    output.view(element.storage)[...] = identity


def _out_of_step() -> RingError:
    return RingError("the ranks are out of step: do they all run the same version of ringcoll?")
