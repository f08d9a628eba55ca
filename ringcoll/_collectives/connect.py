"""Making a ring: the ranks agree on the settings, then set up the link."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ringcoll._collectives.agreement import Refusal, blame_minority, blame_refusals
from ringcoll._link import Link
from ringcoll._link.meeting import Meeting
from ringcoll._settings import Settings, read_settings

if TYPE_CHECKING:
    from mpi4py import MPI


def connect(
    parent: MPI.Intracomm, given: Mapping[str, object], label: str
) -> tuple[Link, Settings]:
    failure: Exception | None = None
    try:
        settings = read_settings(given)
    except (TypeError, ValueError) as error:
        settings, failure = Settings(), error
    meeting = Meeting(parent, settings, label)
    answers = meeting.share(Refusal.because(failure, "making the ring") if failure else settings)
    failure = failure or blame_refusals(answers)
    failure = failure or blame_minority(list(map(_facts, answers)), "the settings differ")
    if failure:
        meeting.comm.Free()
        raise failure
    settings = settings._replace(
        timeout=min(answer.timeout for answer in answers),
        warn_after=min(answer.warn_after for answer in answers),
    )
    return Link(meeting, settings), settings


def _facts(settings: Settings) -> tuple[str, ...]:
    return (
        f"set link (RINGCOLL_LINK) to {settings.link}",
        f"set segment_bytes (RINGCOLL_SEGMENT_BYTES) to {settings.segment_bytes or 'the default'}",
    )
