"""Matches a process set's calls by name, whatever their order on each rank, and runs them.

A blocking call with nothing else pending goes straight to the ring, whose own agreement shows
whether every rank is making the same one. Otherwise the ring's background thread trades names in
rounds, for as long as this rank has something pending.
"""

import threading
import time
from collections import defaultdict
from concurrent.futures import CancelledError, Future
from typing import Any, NamedTuple

import ringcoll as rc
from ringcoll._front import (
    Lock,
    awake_seconds,
    call_site,
    core_of,
    deferred_sites,
    log,
    name_ranks,
    recorder,
)
from ringcoll.horovod import _timeline as timeline
from ringcoll.horovod.common.exceptions import HorovodInternalError
from ringcoll.horovod.torch._ledger import Entry, Ledger, News
from ringcoll.horovod.torch._requests import COMPARE, JOIN, Request, fused, zeros_for

# Between rounds that bring nothing. They happen only while all ranks wait for different names.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02
# The round in which these fall due is all that they need.
_LEDGER_ONLY = (JOIN, COMPARE, "barrier")
_SHUT_DOWN = "Horovod has been shut down"


class _Pending(NamedTuple):
    request: Request
    future: Future[Any]
    site: str
    made: float


class Coordinator:
    def __init__(self, ring: rc.Ring) -> None:
        self.ring, self._core = ring, core_of(ring)
        self.rank, self.size = self._core.rank, self._core.size
        self.closing = False
        self._ledger = Ledger(self._core)
        self._lock: Any = Lock()
        self._news = threading.Condition(self._lock)
        self._pending: dict[str, _Pending] = {}
        self._unannounced: list[str] = []
        self._unnamed: dict[str, int] = {}
        self._ring_in_use = False

    def run(self, request: Request, name: str | None) -> Any:
        with self._lock:
            number = self._number(request, name)
            direct = not (self._ring_in_use or self._ledger.entries or request.kind == JOIN)
            self._ring_in_use |= direct
        if direct:
            try:
                began = time.monotonic()
                results = request.run(self._core, name)
                if recorder.sinks:
                    track = _track(_key(request, name, number))
                    timeline.record(track, request.kind, began, began, 1)
                return request.finish(results)
            except rc.MismatchError:
                pass
            except rc.RingError as error:
                raise _as_horovod(error) from None
            finally:
                with self._lock:
                    self._ring_in_use = False
                    self._start_rounds()
        return self._enqueue(request, _key(request, name, number)).result()

    def submit(self, request: Request, name: str | None) -> Future[Any]:
        with self._lock:
            number = self._number(request, name)
        return self._enqueue(request, _key(request, name, number))

    def close(self) -> None:
        self.closing = True
        self.ring.close()
        with self._lock:  # the ring may have dropped the rounds before they began
            self._fail_all(HorovodInternalError(_SHUT_DOWN))

    def _number(self, request: Request, name: str | None) -> int:
        """Unnamed calls of one kind are matched by their order."""
        if name is not None:
            return 0
        number = self._unnamed[request.kind] = self._unnamed.get(request.kind, 0) + 1
        return number

    def _enqueue(self, request: Request, key: str) -> Future[Any]:
        # The caller has had its error and moved on, but the other ranks have yet to hear of it.
        if (earlier := self._pending.get(key)) and earlier.request.error:
            earlier.future.exception()
        pending = _Pending(request, Future(), call_site(), time.monotonic())
        with self._lock:
            if key in self._pending:
                raise ValueError(f"{key} is already pending: give each call in flight its own name")
            self._pending[key] = pending
            self._unannounced.append(key)
            self._news.notify()
            try:
                self._start_rounds()
            except rc.RingError as error:
                self._fail_all(error)
        return pending.future

    def _start_rounds(self) -> None:
        if self._pending and not self._ring_in_use:
            self._core.submit(self._rounds)
            self._ring_in_use = True

    def _fail_all(self, error: Exception) -> None:
        for pending in self._pending.values():
            pending.future.set_exception(_as_horovod(error))
        self._pending.clear()
        self._unannounced.clear()
        self._ring_in_use = False

    def _rounds(self) -> None:
        pause = 0.0
        try:
            while True:
                with self._lock:
                    if pause and not self._unannounced:
                        self._news.wait(pause)
                    if not self._pending:
                        self._ring_in_use = False
                        return
                    if self.closing and pause:
                        raise HorovodInternalError(_SHUT_DOWN)
                    fresh = [(key, self._pending[key].request) for key in self._unannounced]
                    self._unannounced.clear()
                    deferred_sites[threading.get_ident()] = self._describe_pending()
                news = News([(key, each.summary()) for key, each in fresh], self._check_stalls())
                eventful = self._ledger.exchange(news)
                pause = 0 if eventful else min(2 * pause or _SHORTEST_PAUSE, _LONGEST_PAUSE)
                self._run_due()
        except Exception as error:
            with self._lock:
                self._fail_all(error)

    def _describe_pending(self) -> str:
        """For the ring's own warning, if a rank does not even come to the round."""
        keys = list(self._pending)
        more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
        return f"{self._pending[keys[0]].site} (for {', '.join(keys[:5])}{more})"

    def _check_stalls(self) -> list[str]:
        """Warn of this rank's calls that others are slow to make. Returns those that time out."""
        timeout, warn_after, *_ = self._core.settings
        expired = []
        for key, entry in self._ledger.entries.items():
            if key == JOIN or self.rank not in entry.summaries:
                continue
            waited = awake_seconds() - entry.since
            if waited > timeout:
                expired.append(key)
            elif waited > warn_after and not entry.warned:
                entry.warned = True
                log.warning("%s", self._stall(key, f"is still waiting after {warn_after:g} s"))
        return expired

    def _stall(self, key: str, what: str) -> str:
        missing = name_ranks(self._ledger.missing(key))
        return f"{key} at {self._pending[key].site} {what}: not yet called by {missing}"

    def _run_due(self) -> None:
        batches: dict[object, list[tuple[str, Request]]] = defaultdict(list)
        due = self._ledger.due()
        for key in due:
            entry = self._ledger.entries[key]
            own = self._pending[key].request if self.rank in entry.summaries else None
            summary, *others = entry.summaries.values()
            if error := self._objection(key, entry):
                self._settle(key, error)
            elif summary.kind not in _LEDGER_ONLY:
                fusable = summary.kind == "allreduce" and all(each == summary for each in others)
                batches[(summary.op,) if fusable else key].append((key, own or zeros_for(summary)))
        for batch in batches.values():
            self._run_batch(batch)
        for key in due:
            if key == JOIN:
                self._unnamed.clear()  # ranks that joined early have counted fewer calls
            if key in self._ledger.entries:
                self._settle(key, self._conclude(key))

    def _conclude(self, key: str) -> object:
        """The result of a call that needs only the ledger."""
        if key == JOIN:
            return self._ledger.joined()[-1]
        summaries = sorted(self._ledger.entries[key].summaries.items())
        withdrawn = {name for _, summary in summaries for name in summary.note.withdrawn}
        for other in [each for each in self._ledger.entries if each.partition(".")[2] in withdrawn]:
            self._settle(other, CancelledError())
        return {rank: summary.note.pickled for rank, summary in summaries}

    def _objection(self, key: str, entry: Entry) -> Exception | None:
        if missing := self._ledger.missing(key):
            own = self.rank in entry.summaries
            return HorovodInternalError(self._stall(key, "timed out") if own else key, missing)
        for rank, summary in entry.summaries.items():
            if summary.error:
                return HorovodInternalError(
                    f"rank {rank} failed in {key} with {summary.error}", [rank]
                )
        if len(entry.summaries) < self.size and summary.kind not in ("allreduce", *_LEDGER_ONLY):
            joined = self._ledger.joined()
            message = f"{key} cannot run once {name_ranks(joined)} joined: only allreduce can"
            return HorovodInternalError(message, joined)
        return None

    def _run_batch(self, batch: list[tuple[str, Request]]) -> None:
        began, (key, first) = time.monotonic(), batch[0]
        try:
            if len(batch) == 1:
                results = [first.run(self._core, _track(key))]
            else:
                together = fused([request for _, request in batch])
                results = together.finish(together.run(self._core, None))
        except (rc.RingError, TypeError, ValueError) as error:
            if len(batch) == 1:
                self._settle(key, error)
                return
            for each in batch:  # so that only the call at fault fails
                self._run_batch([each])
            return
        for (key, request), result in zip(batch, results):
            if recorder.sinks and (pending := self._pending.get(key)):
                timeline.record(_track(key), request.kind, pending.made, began, len(batch))
            self._settle(key, request.finish(result))

    def _settle(self, key: str, outcome: object) -> None:
        with self._lock:
            own = self.rank in self._ledger.entries.pop(key).summaries
            pending = self._pending.pop(key) if own else None
        if pending and isinstance(outcome, Exception):
            pending.future.set_exception(_as_horovod(outcome))
        elif pending:
            pending.future.set_result(outcome)


def _key(request: Request, name: str | None, number: int) -> str:
    if request.kind == JOIN:
        return JOIN
    return f"{request.kind}.noname.{number}" if name is None else f"{request.kind}.{name}"


def _track(key: str) -> str:
    """Unnamed calls share one name, so that they share a timeline track."""
    return key.partition(".noname.")[0]


def _as_horovod(error: Exception) -> Exception:
    return (
        HorovodInternalError(str(error), error.ranks) if isinstance(error, rc.RingError) else error
    )
