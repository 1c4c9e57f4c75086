"""Structured logging to stderr. An event and its fields take one line, whatever their values."""

import json
import logging
import re
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

logger = logging.getLogger("workbridge")

_NEEDS_NO_QUOTES = re.compile(r"[\w./:@%+-]+", re.ASCII)


def log_event(name: str, level: int = logging.INFO, /, **fields: object) -> None:
    """Log `event=NAME key=value…`, leaving out the fields that are None."""
    if logger.isEnabledFor(level):
        pairs = (f"{key}={quote_value(item)}" for key, item in fields.items() if item is not None)
        logger.log(level, "%s", " ".join([f"event={name}", *pairs]))


def write_lines(lines: Iterable[str]) -> None:
    """Log `lines` at level INFO with one write.

    It is for the lines that every operation logs: a `LogRecord` costs a fifth of a whole read.
    """
    if logger.isEnabledFor(logging.INFO):
        prefix = _format_prefix("INFO")
        with suppress(OSError):  # A full disk must not fail the operation.
            sys.stderr.write("".join([f"{prefix}{line}\n" for line in lines]))


def quote_value(value: object) -> str:
    """Return `value` as one token: as it is if that is unambiguous, or else as a JSON string."""
    text = str(value)
    return text if _NEEDS_NO_QUOTES.fullmatch(text) else json.dumps(text)


@lru_cache(maxsize=1)
def _format_second(unix_second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(unix_second))


def _format_prefix(level_name: str) -> str:
    second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
    return f"{_format_second(second)}.{millisecond:03d}Z {level_name} "


class _LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _format_prefix(record.levelname) + super().format(record)


def configure_logging(level: str) -> None:
    """Log Workbridge's records from `level` up, and libraries' from WARNING up, to stderr."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LineFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.raiseExceptions = False  # A full disk must not add a traceback for each record.
    logger.setLevel(level.upper())
