"""How large a segment is, and how large a payload may ride along with agreement."""

# Smaller segments pay more in per-message overhead; larger ones fall out of the cache. A slot
# costs far less than an MPI message: 128 to 512 KiB were within 10% of each other.
_MPI_SEGMENT_BYTES = 1 << 20
_SHM_SEGMENT_BYTES = 256 << 10
# One element of the largest dtype; and a size at which the buffers stay well within 64 MiB.
_LEAST_SEGMENT_BYTES, _MOST_SEGMENT_BYTES = 32, 4 << 20

# Every rank reads every payload, so the limit is on their total. On two ranks over MPI, the
# ring's extra steps cost less than the extra copying from about half of this each.
_PAYLOADS_BYTES = 64 << 10
# In shared memory a step costs only as much as letting this many bytes ride along.
_SHM_STEP_BYTES = 6 << 10
_LEAST_RIDE_BYTES = 64


def sizes_for(ranks: int, asked_segment_bytes: int | None, all_shm: bool) -> tuple[int, int]:
    """The largest payload, and the largest segment."""
    segment = asked_segment_bytes or (_SHM_SEGMENT_BYTES if all_shm else _MPI_SEGMENT_BYTES)
    segment = min(max(segment, _LEAST_SEGMENT_BYTES), _MOST_SEGMENT_BYTES)
    ride = _PAYLOADS_BYTES // ranks
    if all_shm:
        ride = min(ride, _SHM_STEP_BYTES * (ranks - 1))
    return min(max(ride, _LEAST_RIDE_BYTES), segment), segment
