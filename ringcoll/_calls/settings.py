"""The ranks agree on a new ring's settings."""

from collections.abc import Mapping

from ringcoll._calls.agreement import Refusal, blame_minority, blame_refusals
from ringcoll._health.notices import Notices
from ringcoll._settings import Settings, read_settings
from ringcoll._transport.interfaces import Rendezvous

_SHARED = ("link", "segment_bytes", "algorithm", "levels", "single_copy")


def agree_on_settings(
    rendezvous: Rendezvous, given: Mapping[str, object], label: str, name: str
) -> tuple[Notices, Settings, str]:
    """And on the first rank's name for the ring. A rank with a bad setting still takes part, so
    that the others hear of it."""
    failure: Exception | None = None
    try:
        settings = read_settings(given)
    except (TypeError, ValueError) as error:
        settings, failure = Settings(), error
    notices = rendezvous.meet(settings, label)
    own = Refusal.because(failure, "making the ring") if failure else settings
    answers, names = map(list, zip(*rendezvous.share((own, name))))
    failure = failure or blame_refusals(answers)
    failure = failure or blame_minority(list(map(_facts, answers)), "the settings differ")
    if failure:
        rendezvous.fail_together(failure)
    settings = settings._replace(
        timeout=min(answer.timeout for answer in answers),
        given_timeout=min(answer.given_timeout for answer in answers),
        warn_after=min(answer.warn_after for answer in answers),
    )
    return notices, settings, names[0]


def _facts(settings: Settings) -> tuple[str, ...]:
    return tuple(
        f"set {field} (RINGCOLL_{field.upper()}) to {getattr(settings, field) or 'the default'}"
        for field in _SHARED
    )
