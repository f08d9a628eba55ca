import json
import tracemalloc

import pytest

from ringcoll._trace.collector import Collector
from ringcoll._trace.records import DONE, Batch, CallRecord


def batch(rank, numbers, wait=0.0):
    calls = [CallRecord("r", n, f"step {n}", n, n + 0.5, wait, DONE) for n in numbers]
    return Batch(rank, {"r": [0, 1]}, calls, []).encode()


def test_a_cut_batch_costs_only_itself_and_a_late_wait_keeps_its_name(tmp_path):
    collector = Collector(str(path := tmp_path / "trace.json"))
    collector.feed(0, batch(0, [9999])[:-9] + batch(0, range(1500), wait=1e-6))
    collector.feed(1, batch(1, range(1501)))
    collector.checkpoint()
    assert sum(event["ph"] == "X" for event in json.loads(path.read_text())) == 3001
    for byte in batch(0, [1500], wait=0.25):
        collector.feed(0, bytes([byte]))
    assert collector.close()[2] == "  0.250 s in step 1500 (1 call)"
    assert sum(event["ph"] == "X" for event in json.loads(path.read_text())) == 3002


@pytest.mark.slow
def test_memory_is_bounded_when_a_rank_sends_nothing(tmp_path):
    collector, sizes = Collector(str(tmp_path / "trace.json")), []
    tracemalloc.start()
    for start in range(0, 30_000, 1000):
        collector.feed(0, batch(0, range(start, start + 1000)))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    collector.close()
    assert sizes[-1] < 1.3 * sizes[11]
