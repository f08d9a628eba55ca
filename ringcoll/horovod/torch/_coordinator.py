"""Matches a process set's calls by name, whatever their order on each rank, and runs them.

A blocking call with nothing else pending goes straight to the ring, whose own agreement shows
whether every rank is making the same one. Otherwise the ring's background thread trades names in
rounds, for as long as this rank has something pending.
"""

import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import CancelledError, Future
from itertools import chain, islice
from typing import Any, NamedTuple

import ringcoll as rc
from ringcoll._front import (
    Lock,
    awake_seconds,
    call_site,
    core_of,
    deferred_sites,
    follow,
    log,
    name_ranks,
    recorder,
    summarize,
)
from ringcoll.horovod import _timeline as timeline
from ringcoll.horovod.common.exceptions import HorovodInternalError
from ringcoll.horovod.torch._ledger import Entry, Ledger, News
from ringcoll.horovod.torch._requests import COMPARE, JOIN, Request, key_of, run_fused, zeros_for

# Between rounds that bring nothing. They happen only while all ranks wait for different names.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.02
# The round in which these fall due is all that they need.
_LEDGER_ONLY = (JOIN, COMPARE, "barrier")
_STALL_CHECK_SECONDS = 0.1
_SHUT_DOWN = "Horovod has been shut down"


class _Pending(NamedTuple):
    request: Request
    future: Future[Any]
    site: str
    made: float


class Coordinator:
    def __init__(self, ring: rc.Ring) -> None:
        self.ring, self.rank, self.size = ring, rc.rank(ring), rc.size(ring)
        self.closing = False
        self._lock: Any = Lock()
        self._news = threading.Condition(self._lock)
        follow(ring, self._start)

    def _start(self) -> None:
        self._core = core_of(self.ring)
        self._ledger = Ledger(self._core)
        # Only each key's first call is announced. All but one of its calls are reports of errors.
        self._pending: dict[str, list[_Pending]] = {}
        self._unannounced: list[str] = []
        self._unnamed: Counter[str] = Counter()
        self._ring_in_use, self._next_stall_check = False, 0.0

    def run(self, request: Request, name: object) -> Any:
        with self._lock:
            key = self._key(request.kind, name)
            direct = not (self._ring_in_use or self._ledger.entries or request.kind == JOIN)
            self._ring_in_use |= direct
        if direct:
            try:
                began = time.monotonic()
                results = request.run(self._core, None if name is None else key)
            except rc.RingError as error:
                if not self._core.is_open:
                    raise _as_horovod(error) from None
            except Exception as error:  # the others have come to the rounds, to ask why
                self._enqueue(Request(request.kind, [], error=summarize(error)), key)
                raise
            else:
                if recorder.sinks:
                    timeline.record(_track(key), request.kind, began, began, 1)
                return request.finish(results)
            finally:
                with self._lock:
                    self._ring_in_use = False
                    self._start_rounds()
        return self._enqueue(request, key).result()

    def submit(self, request: Request, name: object) -> Future[Any]:
        with self._lock:
            return self._enqueue(request, self._key(request.kind, name))

    def close(self) -> None:
        self.closing = True
        self.ring.close()
        with self._lock:  # the ring may have dropped the rounds before they began
            self._fail_all(HorovodInternalError(_SHUT_DOWN))

    def _key(self, kind: str, name: object) -> str:
        """Unnamed calls of one kind are matched by their order."""
        if name is not None or kind == JOIN:
            return JOIN if kind == JOIN else key_of(kind, name)
        self._unnamed[kind] += 1
        return f"{kind} #{self._unnamed[kind]}"

    def _enqueue(self, request: Request, key: str) -> Future[Any]:
        pending = _Pending(request, Future(), call_site(), time.monotonic())
        with self._lock:
            calls = self._pending.setdefault(key, [])
            if not (request.error or all(each.request.error for each in calls)):
                error = ValueError(
                    f"{key} is already pending: give each call in flight its own name"
                )
                self._enqueue(Request(request.kind, [], error=summarize(error)), key)
                raise error
            calls.append(pending)
            self._unannounced += [key] * (len(calls) == 1)
            self._news.notify()
            self._start_rounds()
        return pending.future

    def _start_rounds(self) -> None:
        try:
            if self._pending and not self._ring_in_use:
                self._core.submit(self._rounds)
                self._ring_in_use = True
        except rc.RingError as error:
            self._fail_all(error)

    def _fail_all(self, error: Exception) -> None:
        for pending in chain(*self._pending.values()):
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
                    fresh = [(key, self._pending[key][0].request) for key in self._unannounced]
                    self._unannounced.clear()
                    deferred_sites[threading.get_ident()] = self._describe_pending()
                news = News([(key, each.summary()) for key, each in fresh], self._check_stalls())
                due = self._ledger.exchange(news)
                pause = min(2 * pause or _SHORTEST_PAUSE, _LONGEST_PAUSE) if due is None else 0
                self._run_due(due or [])
        except Exception as error:
            if not isinstance(error, rc.RingError):  # the ledgers may now differ
                self._core.give_up(error)
            with self._lock:
                self._fail_all(error)

    def _describe_pending(self) -> str:
        """For the ring's own warning, if a rank does not even come to the round."""
        keys, count = list(islice(self._pending, 5)), len(self._pending)
        more = f" and {count - 5} more" if count > 5 else ""
        return f"{self._pending[keys[0]][0].site} (for {', '.join(keys)}{more})"

    def _check_stalls(self) -> list[str]:
        """Warn of this rank's calls that others are slow to make. Returns those that time out."""
        (timeout, warn_after, *_), now, expired = self._core.settings, awake_seconds(), []
        for key, entry in self._ledger.entries.items() if now > self._next_stall_check else ():
            self._next_stall_check = now + _STALL_CHECK_SECONDS
            if now - entry.since <= min(timeout, warn_after):
                break  # the rest are younger
            if key == JOIN or self.rank not in entry.summaries:
                continue
            if now - entry.since > timeout:
                expired.append(key)
            elif not entry.warned:
                entry.warned = True
                log.warning("%s", self._stall(key, f"is still waiting after {warn_after:g} s"))
        return expired

    def _stall(self, key: str, what: str) -> str:
        missing = name_ranks(self._ledger.missing(key))
        return f"{key} at {self._pending[key][0].site} {what}: not yet called by {missing}"

    def _run_due(self, due: list[str]) -> None:
        batches: dict[object, list[tuple[str, Request]]] = defaultdict(list)
        for key in due:
            entry = self._ledger.entries[key]
            own = self._pending[key][0].request if self.rank in entry.summaries else None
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
        for other in {each for _, summary in summaries for each in summary.note.withdrawn}:
            if other in self._ledger.entries:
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
        began, (key, first), core = time.monotonic(), batch[0], self._core
        try:
            if len(batch) == 1:
                results = [first.run(core, _track(key))]
            else:
                results = core.perform("allreduce", run_fused, core, [each for _, each in batch])
        except Exception as error:
            if len(batch) == 1:
                self._settle(key, error)
                return
            for each in batch:  # so that only the call at fault fails
                self._run_batch([each])
            return
        for (key, request), result in zip(batch, results):
            if recorder.sinks and (calls := self._pending.get(key)):
                timeline.record(_track(key), request.kind, calls[0].made, began, len(batch))
            self._settle(key, request.finish(result))

    def _settle(self, key: str, outcome: object) -> None:
        with self._lock:
            if self.rank not in self._ledger.entries.pop(key).summaries:
                return
            future = self._pending[key].pop(0).future
            if self._pending[key]:
                self._unannounced.append(key)
            else:
                del self._pending[key]
        if isinstance(outcome, Exception):
            future.set_exception(_as_horovod(outcome))
        else:
            future.set_result(outcome)


def _track(key: str) -> str:
    """Unnamed calls share one name, so that they share a timeline track."""
    kind, _, number = key.partition(" #")
    return kind if kind.isalpha() and number else key


def _as_horovod(error: Exception) -> Exception:
    return (
        HorovodInternalError(str(error), error.ranks) if isinstance(error, rc.RingError) else error
    )
