"""The steady clock: seconds near Unix time that do not change when the wall clock is set.

Queue order, deadlines and retention use it. `convert_to_wall_time` gives the time to display.
Whatever is an absolute date, such as the expiry of a token, uses the wall clock instead.
"""

import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from workbridge.disk import get_boot_id
from workbridge.state import write_private_file

# Some Python builds lack `time.CLOCK_BOOTTIME`. On macOS, CLOCK_MONOTONIC includes suspension.
_CLOCK_ID = 7 if sys.platform == "linux" else time.CLOCK_MONOTONIC
_SKEW_RESOLUTION_SECONDS = 1.0
_SAVE_INTERVAL_SECONDS = 3600.0


def get_boottime() -> float:
    """Return seconds on a monotonic clock that also advances while the machine is suspended."""
    return time.clock_gettime(_CLOCK_ID)


class _ClockState(msgspec.Struct):
    boot_id: str
    offset: float
    """The steady time minus `get_boottime()`."""
    skew: float = 0.0
    """The wall time minus the steady time."""
    saved_at: float = 0.0


_state = _ClockState(get_boot_id(), time.time() - get_boottime())


def get_time() -> float:
    return time.clock_gettime(_CLOCK_ID) + _state.offset


def set_time(timestamp: float) -> None:
    """Make `get_time` return `timestamp` now. Call it only before the process serves."""
    _state.offset, _state.saved_at = timestamp - get_boottime(), 0.0
    _update_skew()


def convert_to_wall_time(timestamp: float) -> float:
    """Return the steady `timestamp` as a Unix time, by the wall clock's present setting."""
    return timestamp + _state.skew


def convert_to_datetime(timestamp: float) -> datetime:
    return datetime.fromtimestamp(convert_to_wall_time(timestamp), UTC)


def load_state(path: Path) -> None:
    """Continue the clock that was saved in `path`. Only a reboot is measured by the wall clock."""
    with suppress(OSError, msgspec.DecodeError):
        saved = msgspec.json.decode(path.read_bytes(), type=_ClockState)
        is_same_boot = saved.boot_id == _state.boot_id
        now = get_boottime() + saved.offset if is_same_boot else time.time() - saved.skew
        set_time(max(now, saved.saved_at))


def save_state_if_changed(path: Path) -> None:
    """Detect a step of the wall clock, and save the state in `path`. Call it every second."""
    _update_skew()
    if (now := get_time()) - _state.saved_at > _SAVE_INTERVAL_SECONDS:
        _state.saved_at = now
        with suppress(OSError):
            write_private_file(path, msgspec.json.encode(_state).decode())


def _update_skew() -> None:
    before, wall_time, after = get_time(), time.time(), get_time()
    # A range, because the process may be stopped between the readings.
    if not (
        before - _SKEW_RESOLUTION_SECONDS
        < wall_time - _state.skew
        < after + _SKEW_RESOLUTION_SECONDS
    ):
        _state.skew, _state.saved_at = wall_time - after, 0.0
