"""Raises this process's soft RLIMIT_NOFILE, and records the previous value for commands.

Commands get the limit that the owner's shell had: with a higher one, programs that use `select`
can fail, and programs that close every possible descriptor become slow.
"""

import resource
from contextlib import suppress

_inherited_limit: int | None = None


def raise_descriptor_limit(requested_limit: int) -> None:
    """Raise the soft limit to `requested_limit`, or as far as the hard limit allows."""
    global _inherited_limit  # noqa: PLW0603 - the limit itself is process-wide state
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < (new_limit := min(requested_limit, hard_limit)):
        with suppress(ValueError, OSError):  # macOS has a maximum below the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
            _inherited_limit = _inherited_limit or soft_limit


def get_inherited_descriptor_limit() -> int | None:
    """Return the soft limit that this process started with, or None if it was not raised."""
    return _inherited_limit
