"""The steps that all ranks go through together in one call."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ringcoll._collectives.adasum import Adasum
from ringcoll._collectives.agreement import Claim, Refusal, judge
from ringcoll._collectives.arguments import Arguments, Call, check
from ringcoll._collectives.buffers import Buffers
from ringcoll._collectives.jobs import Compiled, JobCache, label_of
from ringcoll._collectives.planning import Lengths, contributed_lengths, is_adasum
from ringcoll._elements import Array
from ringcoll._errors import RingError
from ringcoll._link import Job, Link
from ringcoll._ops import Sum


class Outcome(NamedTuple):
    call: Call
    results: list[Any]
    # Set if running this job again is all there is to a repeat of the call.
    repeatable: tuple[Compiled, Job] | None


class Protocol:
    """An error that leaves the ranks in step is returned; one that is raised breaks the ring."""

    def __init__(self, link: Link, jobs: JobCache) -> None:
        self._link = link
        self._jobs = jobs
        self._ranks = len(jobs.seat.order)

    def perform(self, arguments: Arguments, disputed: bool = False) -> Outcome | Exception:
        """`disputed` means that the call has already opened, and the digests differed."""
        label = label_of(arguments.collective, arguments.name)
        try:
            call = check(arguments, self._ranks)
            attempt = None if disputed else self._prepare(call, None)
        except Exception as error:
            return self.refuse(error, label)
        if attempt and (outcome := attempt()):
            return outcome
        if not attempt and not disputed:
            self._link.dissent(label)

        claim = Claim(call.description, call.name)
        claims = self._share(claim, label)
        if verdict := judge(claims):
            return verdict
        # Only lengths differ, as an all-gather's and an all-to-all's may.
        try:
            descriptions = [description for description, _ in claims]
            attempt = self._prepare(call, contributed_lengths(descriptions, self._jobs.seat.rank))
        except Exception as error:
            return self.refuse(error, label)
        assert attempt
        return attempt() or judge(self._share(claim, label)) or _out_of_step()

    def refuse(self, error: Exception, label: str) -> Exception:
        """Tell the other ranks why this one cannot take part."""
        self._link.dissent(label)
        self._share(Refusal.because(error, label), label)
        return error

    def _prepare(self, call: Call, lengths: Lengths | None) -> Callable[[], Outcome | None] | None:
        """Do all that can fail on this rank alone. None if `out` says that lengths differ."""
        description = call.description
        compiled = self._jobs.for_call(call, lengths)
        plan = compiled.plan
        guessed = description.kind == "all_gather" and not lengths
        if guessed and call.outputs and [out.array.shape for out in call.outputs] != plan.shapes:
            return None
        job = compiled.job(description.collective, call.name)
        buffers = Buffers(call, plan.shapes)
        adasum = None
        if is_adasum(description, self._jobs.seat):
            rank, use_native = self._jobs.seat.rank, self._jobs.use_native
            adasum = Adasum(buffers, call.elements, plan.cut, rank, use_native)
        work = compiled.program.bind(
            buffers.inputs, adasum.collected if adasum else buffers.outputs
        )

        def attempt() -> Outcome | None:
            if not self._link.run(job, work):
                return None
            if adasum:
                adasum.combine(lambda dots: self._sum(dots, job.label))
            if adasum and description.kind == "allreduce":
                completion = self._jobs.for_completion(description, call.elements, plan)
                self._run_agreed(completion, job.label, buffers.outputs, buffers.outputs)
            return Outcome(call, buffers.deliver(), None if adasum or lengths else (compiled, job))

        return attempt

    def _share(self, value: object, label: str) -> list[Any]:
        """Every rank's `value`."""
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        sizes = self._gather(np.array([own.size]), None, label)
        pickles = self._gather(own, tuple((size,) for size in sizes.tolist()), label)
        return [pickle.loads(each.data) for each in np.split(pickles, sizes.cumsum()[:-1])]

    def _gather(self, own: Array, lengths: Lengths | None, label: str) -> Array:
        arguments = Arguments(own, None, "all_gather", None, 0, None, None, None, None, None)
        compiled = self._jobs.for_call(check(arguments, self._ranks), lengths)
        gathered = np.empty(compiled.plan.shapes[0], own.dtype)
        self._run_agreed(compiled, label, [own], [gathered])
        return gathered

    def _sum(self, arrays: list[Array], label: str) -> list[Array]:
        """Cut between rows, so that equal values within a row give equal sums."""
        arguments = Arguments(
            arrays, None, "grouped_allreduce", Sum, 0, "balanced", None, True, None, None
        )
        self._run_agreed(self._jobs.for_call(check(arguments, self._ranks)), label, arrays, arrays)
        return arrays

    def _run_agreed(
        self, compiled: Compiled, label: str, inputs: list[Array], outputs: list[Array]
    ) -> None:
        if not self._link.run(compiled.job(label), compiled.program.bind(inputs, outputs)):
            raise _out_of_step()


def _out_of_step() -> RingError:
    return RingError("the ranks are out of step: do they all run the same version of ringcoll?")
