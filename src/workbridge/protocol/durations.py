"""Parses the durations that flags and the `job` command accept."""

import re

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]+)?"
_PART = re.compile(rf"({_NUMBER})(ms|s|m|h|d)")


def parse_duration(duration: str) -> float:
    """Return the seconds in a `duration` such as `90`, `1.5s`, `10m` or `1h30m`."""
    normalized = f"{duration}s" if re.fullmatch(_NUMBER, duration) else duration
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _PART.findall(normalized))
    if _PART.sub("", normalized) or seconds <= 0:
        raise ValueError(f"{duration!r} is not a duration such as 30s, 10m or 1h30m")
    return seconds
