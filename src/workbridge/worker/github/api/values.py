"""Reads values of unknown type from a decoded request body."""

from typing import Any


def coerce_to_list(value: object) -> list[object]:
    """GitHub accepts a single value where it expects a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def require_object(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected an object, got {value!r:.50}")
    return value


def require_string(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected a string, got {value!r:.50}")
    return value
