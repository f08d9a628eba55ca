"""The clock for deadlines. It stands still while the process is suspended."""

from time import monotonic  # by name, so that a test's mock of it stays out

# Waiting threads read the clock every few milliseconds, so in a longer gap none was running.
_LONGEST_GAP_SECONDS = 0.1

_reading = monotonic(), 0.0


def awake_seconds() -> float:
    """It advances only as long as somebody keeps reading it."""
    global _reading
    (then, total), now = _reading, monotonic()
    total += min(now - then, _LONGEST_GAP_SECONDS)
    _reading = now, total
    return total
