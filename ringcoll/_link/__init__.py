"""A link moves a schedule's bytes between ranks. It knows nothing of collectives."""

from ringcoll._link.job import DIGEST_BYTES, Job
from ringcoll._link.link import Link

__all__ = ["DIGEST_BYTES", "Job", "Link"]
