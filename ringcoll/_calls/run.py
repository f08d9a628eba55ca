"""Stage 3 of a call: what all ranks go through together. csrc/py_dispatcher.c has the twin of `run`
for plain arguments, and comes here as soon as anything is wrong."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ringcoll._algorithms.choose import Collective
from ringcoll._arrays.elements import Array, element_of, unpickle_each
from ringcoll._arrays.torch_tensors import RequiresGrad
from ringcoll._calls.agreement import Claim, Refusal, blame_minority, judge, python_values_of
from ringcoll._calls.bind import Bound
from ringcoll._calls.describe import Arguments, Description
from ringcoll._calls.notes import WORD, news_bytes, shortened, words_of
from ringcoll._calls.plan import Planner
from ringcoll._calls.python_values import Substitute, reconcile
from ringcoll._errors import RingError
from ringcoll._extension import as_bytes
from ringcoll._kernels.work import TensorCuts, Work
from ringcoll._runtime.callbacks import TaggedName
from ringcoll._transport.transport import Transport

_WITHIN_CALL = as_bytes([1, 0])  # the digest of ringcoll's own transfers
_BYTE = element_of(np.dtype(np.uint8))
_OUT_OF_STEP = "the ranks are out of step: do they all run the same version of ringcoll?"


class Outcome(NamedTuple):
    """An error in here has left the ranks in step. One that is raised breaks the ring."""

    result: Any = None
    error: BaseException | None = None


class Refused(Exception):
    """How a call ends that only carries a Refusal."""


class Runner:
    """`differentiate` makes a call a part of the autograd graph."""

    def __init__(
        self, transport: Transport, planner: Planner, differentiate: Callable[[Arguments], Outcome]
    ) -> None:
        self._transport, self._planner, self._differentiate = transport, planner, differentiate
        self._rank, self._ranks = planner.me.rank, planner.me.size

    def run(
        self,
        arguments: Arguments,
        news: bytes | None = None,
        substitutes: Mapping[int, Substitute] | None = None,
    ) -> Outcome:
        """With `news`, the call has been opened once already."""
        self._transport.monitor.life.check_open()
        if arguments.function.collective is None:
            self._tell(arguments.x, arguments.name)
            return Outcome(error=Refused())
        try:
            call = Description(arguments, self._rank, self._ranks, substitutes)
            note = call.note(self._planner)
            # The first opening may have to do without the data, and only spread the notes.
            is_known = call.is_exact and not (call.rules.joins or call.lacks_input)
            bound = Bound(call, self._planner, news) if is_known or news is not None else None
        except RequiresGrad:
            return self._differentiate(arguments)
        except Exception as error:
            return self.refuse(arguments, error)
        if not bound:
            self._transport.dissent(shortened(note), arguments.function.tag(arguments.name))
        elif self._transport.run(bound.digest, shortened(note), bound.work):
            return Outcome(bound.finish(self._run_agreed))

        if news is None and (news := self.read_news(note)) is not None:
            try:
                bound = Bound(call, self._planner, news)
            except Exception as error:
                return self.refuse(arguments, error)
            if self._transport.run(bound.digest, b"", bound.work):
                return Outcome(bound.finish(self._run_agreed))
        return self._settle(call)

    def read_news(self, own: bytes) -> bytes | None:
        """After an opening: every rank's news, if all are making the same call."""
        notes = self._transport.notes()
        if not own or any(note[:WORD] != own[:WORD] for note in notes):
            return None
        sizes, news = tuple(map(news_bytes, notes)), b"".join([note[WORD:] for note in notes])
        return news if len(news) == sum(sizes) else self._gather(own[WORD:], sizes).tobytes()

    def explain(self, arguments: Arguments, news: bytes | None) -> Outcome:
        """C has found that the digests differ."""
        call = Description(arguments, self._rank, self._ranks)
        if call.lacks_input and news:
            call.adopt(news)
        return self._settle(call)

    def _settle(self, call: Description) -> Outcome:
        """If only the types or sizes of Python's values differ, the call can be made again."""
        arguments = call.arguments
        if arguments.function.leaves_to_mpi(self._transport.tags()):
            return Outcome(NotImplemented)
        answers = self._trade(Claim.of(call), arguments.name)
        if not call.is_reconciled and (values := python_values_of(answers)):
            try:
                substitutes = reconcile(values, call.signature, self._planner.me)
            except Exception as error:
                return self.refuse(arguments, error)
            return self.run(arguments, substitutes=substitutes)
        if verdict := judge(answers):
            return Outcome(error=verdict)
        raise RingError(_OUT_OF_STEP)

    def refuse(self, arguments: Arguments, error: Exception) -> Outcome:
        self._tell(Refusal.because(error, arguments.function.label(arguments.name)), arguments.name)
        return Outcome(error=error)

    def reword(self, arguments: Arguments, error: Exception) -> Outcome:
        """C has met `error`. If the arguments are sound, it is a signal handler's."""
        try:
            with suppress(RequiresGrad):
                Description(arguments, self._rank, self._ranks)
        except Exception as worded:
            return self.refuse(arguments, worded)
        return self.refuse(arguments, error)

    def _tell(self, refusal: Refusal, name: Any) -> None:
        """Tell the other ranks why this one cannot take part."""
        self._transport.dissent(b"")
        self._trade(refusal, name)

    def _trade(self, answer: Claim | Refusal, name: Any) -> Sequence[Any]:
        """Every rank's answer. If they come from different callbacks, then the ranks have made
        their calls in different orders, and later ones would pair wrongly too."""
        origin = name.tag if isinstance(name, TaggedName) else "outside any done-callback"
        own = pickle.dumps(((f"made this call {origin}",), answer))
        sizes = words_of(self._gather(as_bytes([len(own)]), (WORD,) * self._ranks).tobytes())
        facts, answers = zip(*unpickle_each(self._gather(own, sizes), sizes))
        if error := blame_minority(facts, "a callback's call is out of order"):
            raise error
        return answers

    def _gather(self, own: bytes, sizes: tuple[int, ...]) -> Array:
        plan, gathered = self._planner.within_call(Collective.ALL_GATHER), np.empty(sum(sizes), "B")
        tensor = TensorCuts(plan.kernel(_BYTE), (1, (len(own),), 1), (1, sizes, 1))
        self._run_agreed(plan.bind([tensor], [np.frombuffer(own, "B")], [gathered]))
        return gathered

    def _run_agreed(self, work: Work) -> None:
        if not self._transport.run(_WITHIN_CALL, b"", work):
            raise RingError(_OUT_OF_STEP)
