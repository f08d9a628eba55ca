"""A trace of the calls, in the JSON format that Perfetto and chrome://tracing open."""

import json
import threading
import time
from typing import Any, TextIO


class Timeline:
    def __init__(self) -> None:
        self.file: TextIO | None = None
        self._lock = threading.Lock()
        self._start = 0.0
        self._tracks: dict[str, int] = {}

    def start(self, path: str) -> None:
        self.stop()
        file = open(path, "w", encoding="utf-8")  # noqa: SIM115  (open until stop)
        file.write("[" + json.dumps(_title("process_name", 0, "ringcoll")))
        self._start, self._tracks, self.file = time.monotonic(), {}, file

    def record(self, track: str, kind: str, made: float, began: float, fused: int) -> None:
        """A call that has just finished. Each name has a track of its own."""
        spans = [(f"NEGOTIATE_{kind}", made, began), (kind, began, time.monotonic())]
        with self._lock:
            if not self.file:
                return
            events = []
            if track not in self._tracks:
                self._tracks[track] = len(self._tracks) + 1
                events.append(_title("thread_name", self._tracks[track], track))
            for name, start, end in spans:
                start = max(start, self._start)
                times = {"ts": (start - self._start) * 1e6, "dur": max(end - start, 0) * 1e6}
                place = {"ph": "X", "pid": 1, "tid": self._tracks[track]}
                events.append({"name": name.upper(), **place, **times, "args": {"fused": fused}})
            self.file.writelines(f",\n{json.dumps(event)}" for event in events)

    def stop(self) -> None:
        with self._lock:
            if self.file:
                self.file.write("]\n")
                self.file.close()
                self.file = None


def _title(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}


timeline = Timeline()
