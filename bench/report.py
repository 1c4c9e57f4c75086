"""Prints Markdown tables, and compares measured figures with their targets."""

from contextlib import contextmanager
from typing import NamedTuple


class TargetResult(NamedTuple):
    work: str
    target: str
    measured: str
    is_met: bool


target_results = []


def format_number(value):
    """Format `value` with three significant digits, or as an integer from 100."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or not value else f"{value:#.3g}"


def print_table(header, rows):
    """Print nothing if `rows` is empty. Columns after the first are right-aligned."""
    if not rows:
        return
    for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        cells = (format_number(cell) if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


@contextmanager
def collect_table(header):
    """Yield a list for rows, and print them at the end, also if a later row fails."""
    rows = []
    try:
        yield rows
    finally:
        print_table(header, rows)


def _record_result(work, bound, limit, value, unit, detail, is_met):
    measured = f"{format_number(value)}{unit}" + (f" ({detail})" if detail else "")
    target_results.append(TargetResult(work, f"{bound} {limit:g}{unit}", measured, is_met))


def record_minimum(work, value, minimum, unit, detail=""):
    """Record the target that `value` is at least `minimum`."""
    _record_result(work, "at least", minimum, value, unit, detail, value >= minimum)


def record_maximum(work, value, maximum, unit, detail=""):
    """Record the target that `value` is at most `maximum`."""
    _record_result(work, "at most", maximum, value, unit, detail, value <= maximum)


def _format_pair(value, reference, unit):
    return f"{format_number(value)} and {format_number(reference)} {unit}"


def record_time_ratio(work, milliseconds, reference_milliseconds, maximum):
    """Record the target that `milliseconds` is at most `maximum` times the reference."""
    detail = _format_pair(milliseconds, reference_milliseconds, "ms")
    record_maximum(work, milliseconds / reference_milliseconds, maximum, "x the time", detail)


def record_speedup(work, milliseconds, peer_milliseconds, minimum):
    """Record the target that Workbridge is at least `minimum` times as fast as the peer."""
    detail = _format_pair(milliseconds, peer_milliseconds, "ms")
    record_minimum(work, peer_milliseconds / milliseconds, minimum, "x as fast", detail)


def record_rate_ratio(work, rate, peer_rate, minimum, unit="a second"):
    """Record the target that `rate` is at least `minimum` times `peer_rate`."""
    record_minimum(
        work, rate / peer_rate, minimum, "x the rate", _format_pair(rate, peer_rate, unit)
    )


def print_targets(results):
    rows = [[*cells, "met" if is_met else "**missed**"] for *cells, is_met in results]
    print_table(["Work", "Target", "Measured", "Result"], rows)
