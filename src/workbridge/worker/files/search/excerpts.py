"""Extracts the text of a match, and of the lines around it, from a file."""

from collections.abc import Collection, Iterable, Iterator

from workbridge.protocol.fields import MIB, count_utf16_units
from workbridge.protocol.results import SearchMatch
from workbridge.worker.files.text import truncate_utf16

MAX_EXCERPT_UNITS = 2000
_MAX_LINE_BYTES = 16 * MIB


def build_excerpt(before: str, query: str, after: str) -> str:
    """Join the parts of a line, truncated to `MAX_EXCERPT_UNITS` with `query` in the center."""
    context_units = MAX_EXCERPT_UNITS - count_utf16_units(query)
    units_before = max(context_units // 2, context_units - count_utf16_units(after[:context_units]))
    before = truncate_utf16(before[: -units_before - 1 : -1], units_before)[::-1]
    return before + query + truncate_utf16(after, context_units - count_utf16_units(before))


def select_lines(chunks: Iterable[bytes], numbers: Collection[int]) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the first `_MAX_LINE_BYTES` of each line in `numbers` that exists."""
    remaining_numbers = sorted(numbers, reverse=True)
    line_number, line_prefix = 1, b""
    for chunk in chunks:
        first_line, *lines = chunk.split(b"\n")
        lines.insert(0, (line_prefix + first_line)[:_MAX_LINE_BYTES])
        line_prefix = lines.pop()
        while remaining_numbers and remaining_numbers[-1] < line_number + len(lines):
            number = remaining_numbers.pop()
            yield number, lines[number - line_number].removesuffix(b"\r")
        line_number += len(lines)
        if not remaining_numbers:
            return
    if line_prefix and line_number in remaining_numbers:
        yield line_number, line_prefix.removesuffix(b"\r")


def add_context(matches: Collection[SearchMatch], chunks: Iterable[bytes], line_count: int) -> None:
    """Set `before` and `after` of `matches`, from the UTF-8 `chunks` of their file."""
    offsets = range(-line_count, line_count + 1)
    numbers = {max(match.line + offset, 1) for match in matches for offset in offsets}
    lines = {
        number: truncate_utf16(line.decode(errors="replace"), MAX_EXCERPT_UNITS)
        for number, line in select_lines(chunks, numbers)
    }
    for match in matches:
        nearby_numbers = [match.line + offset for offset in offsets if match.line + offset in lines]
        match.before = [lines[number] for number in nearby_numbers if number < match.line]
        match.after = [lines[number] for number in nearby_numbers if number > match.line]
