"""Records that a shared resource has reached its limit, in the log and for `workbridge doctor`.

The record is a file in the state directory, so `doctor` can read it while the daemon's listeners
or its log are the exhausted resource.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from workbridge import logs, state

REPORT_INTERVAL_SECONDS = 10.0
MAX_LISTED_AGE_SECONDS = 300

_directory: Path | None = None
_next_report_times: dict[str, float] = {}


class Overload(NamedTuple):
    resource: str
    cause: str
    age_seconds: float


def _get_directory() -> Path:
    return state.get_state_directory() / "overloads"


def enable_overload_records() -> None:
    """Make `report_overload` write to the state directory. Only a daemon calls this."""
    global _directory  # noqa: PLW0603 - like the log, the records are process-wide
    _directory = _get_directory()


def report_overload(resource: str, cause: str) -> None:
    """Report `cause`, at most once per interval for each `resource`, which is a file name."""
    if (now := time.monotonic()) < _next_report_times.get(resource, 0):
        return
    _next_report_times[resource] = now + REPORT_INTERVAL_SECONDS
    logs.log_event("limit_reached", logging.WARNING, resource=resource, cause=cause)
    if _directory:
        with suppress(OSError):  # The disk is full, or the state directory does not exist.
            _directory.mkdir(mode=0o700, exist_ok=True)
            (_directory / resource).write_text(cause, errors="replace")


def list_recent_overloads() -> Iterator[Overload]:
    """Yield what the daemons of this state directory reported within `MAX_LISTED_AGE_SECONDS`."""
    for path in sorted(_get_directory().glob("*")):
        with suppress(OSError):
            if (age_seconds := time.time() - path.stat().st_mtime) < MAX_LISTED_AGE_SECONDS:
                yield Overload(path.name, path.read_text(errors="replace"), age_seconds)
