"""Where in the user's program a call was made."""

import sys
from contextvars import ContextVar
from types import FrameType

# Set by whoever runs a call on another thread's behalf.
deferred_site: ContextVar[str | None] = ContextVar("deferred_site", default=None)


def call_site() -> str:
    """'file:line' of the innermost frame that belongs to neither ringcoll nor torch."""
    if site := deferred_site.get():
        return site
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("ringcoll.", "torch.")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
