"""Describes why an edit did not apply, in the fixed phrases that LibreChat parses for the model."""

import heapq
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import islice
from typing import NamedTuple

from workbridge.protocol.fields import count_utf16_units
from workbridge.protocol.results import Strategy
from workbridge.worker.files.edit.document import EditDocument, split_lines
from workbridge.worker.files.edit.matching import (
    TextMatch,
    TooManyCandidatesError,
    find_matches,
    match_whitespace_normalized,
)
from workbridge.worker.files.text import truncate_utf16

_MAX_LINE_NUMBERS = 5
_MAX_EXCERPT_LINES = 8
_CONTEXT_LINES = 2
_MAX_LINE_UNITS = 160
_MAX_CANDIDATES = 20
_MIN_SIMILARITY = 0.5
_ELISION = re.compile(r"(?:(?:#|//|/\*|<!--|--|\{/\*) ?)?[\[(]?(?:\.\.\.|…)(?!\w)")
_LINE_NUMBER_PREFIX = re.compile(r"\s*\d+(?: *[|:→]|\t)")
_CONTROL_CHARACTER = re.compile("[\0-\x08\n-\x1f\x7f\u2028\u2029]")


class ConflictHint(NamedTuple):
    text: str
    excerpt: Sequence[tuple[int, str]] = ()
    """The lines that the edit probably targets: each one's number, and its marker and text."""

    def format_text(self, max_excerpt_lines: int) -> str:
        if not (excerpt := self.excerpt[:max_excerpt_lines]):
            return self.text
        first_number, last_number = excerpt[0][0], excerpt[-1][0]
        span = f"lines {first_number}-{last_number}" if len(excerpt) > 1 else f"line {first_number}"
        quoted_lines = _quote_text("\n".join(f"{number}|{line}" for number, line in excerpt))
        return (
            f"{self.text}; the current text at {span} "
            f"(~ whitespace differs, ! text differs) is {quoted_lines}"
        )


TOO_MANY_CANDIDATES = ConflictHint(
    "old_text has too many repetitive line-window candidates; "
    "include more surrounding lines or use an exact match"
)


def describe_ambiguity(
    document: EditDocument, strategy: Strategy, matches: Iterator[TextMatch]
) -> ConflictHint:
    """Return the hint for an edit that has several `matches`."""
    indexes = [document.get_line_index(match.start) for match in islice(matches, _MAX_LINE_NUMBERS)]
    match_count = len(indexes) + sum(1 for _ in matches)
    strategy_text = "" if strategy == "exact" else f" ({strategy})"
    return ConflictHint(
        f"old_text matched {match_count} locations{strategy_text} at "
        f"{_format_line_numbers(indexes, match_count)}; "
        "include more surrounding lines so it matches exactly one"
    )


def describe_not_found(
    document: EditDocument, old_text: str, rejected_match: tuple[Strategy, int] | None = None
) -> ConflictHint:
    """Return the hint for an `old_text` that has no usable match.

    `rejected_match` is the strategy and line index of a match whose whitespace was ambiguous.
    """
    old_lines = split_lines(old_text)
    nonblank_lines = [line for line in document.budget.iterate(old_lines) if line.strip()]
    phrases = ["old_text was not found", *_describe_copy_errors(document, nonblank_lines)]
    if tolerant_match := rejected_match or _find_tolerant_match(document, old_text):
        strategy, start_index = tolerant_match
        phrases.append(
            f"the same text exists at line {start_index + 1} with different whitespace "
            f"({strategy}); copy that whitespace exactly"
        )
    if "\r\n" in document.text and old_text.count("\n") > old_text.count("\r\n"):
        phrases.append("the file uses CRLF line endings")
    if not nonblank_lines:
        return ConflictHint("; ".join(phrases))

    leading_blank_count = old_lines.index(nonblank_lines[0])
    old_lines = old_lines[leading_blank_count:]
    first_line = old_lines[0].strip()
    file_lines = document.budget.iterate(enumerate(document.stripped_lines))
    if tolerant_match:
        # A token match starts at the first token; a line match includes the leading blank lines.
        start_index += 0 if strategy == "whitespace-normalized" else leading_blank_count
    elif len(nonblank_lines) > 1 and (
        indexes := [index for index, line in file_lines if line == first_line]
    ):
        locations = _format_line_numbers(indexes[:_MAX_LINE_NUMBERS], len(indexes))
        phrases.append(f"its first line appears at {locations}, but the lines after it differ")
        start_index = max(
            indexes[:_MAX_CANDIDATES],
            key=lambda index: _count_equal_lines(document, index, old_lines),
        )
    elif (closest_index := _find_closest_line(document, first_line)) is not None:
        start_index = closest_index
        quoted_line = _quote_text(_sanitize_line(document.stripped_lines[start_index]))
        phrases.append(f"the closest line is line {start_index + 1}: {quoted_line}")
    else:
        return ConflictHint("; ".join(phrases))
    return ConflictHint("; ".join(phrases), _build_excerpt(document, start_index, old_lines))


def _find_tolerant_match(document: EditDocument, old_text: str) -> tuple[Strategy, int] | None:
    """Return the strategy and line index of a match that differs only in whitespace."""
    with suppress(TooManyCandidatesError):
        if search_result := find_matches(document, old_text, old_text, tolerant=True):
            strategy, first_match, _ = search_result
            return strategy, document.get_line_index(first_match.start)
        # The file may lack only the whitespace around `old_text`.
        stripped_text = old_text.strip()
        if stripped_text != old_text:
            matches = match_whitespace_normalized(document, stripped_text, stripped_text)
            if match := next(matches, None):
                return "whitespace-normalized", document.get_line_index(match.start)
    return None


def _describe_copy_errors(document: EditDocument, old_lines: list[str]) -> Iterator[str]:
    """Yield a phrase if `old_lines` have an elision that the file lacks, or line numbers."""
    budget = document.budget
    elisions = {line.strip() for line in budget.iterate(old_lines) if _ELISION.match(line.strip())}
    if elisions and elisions.difference(document.stripped_lines):
        yield (
            'it contains an elision placeholder ("..."); '
            "copy the exact lines instead of abbreviating"
        )
    if old_lines and all(map(_LINE_NUMBER_PREFIX.match, budget.iterate(old_lines))):
        yield "it appears to include line-number prefixes from read_file output; remove them"


def _format_line_numbers(indexes: list[int], total_count: int) -> str:
    """Format `indexes`, the first of `total_count` line indexes, as line numbers."""
    numbers = [str(index + 1) for index in indexes]
    if total_count > len(indexes):
        # LibreChat's grammar has a remainder only after five numbers, so duplicates are kept.
        return f"lines {', '.join(numbers)} and {total_count - len(indexes)} more"
    numbers = list(dict.fromkeys(numbers))
    return f"line{'s' * (len(numbers) > 1)} {', '.join(numbers)}"


def _count_equal_lines(document: EditDocument, start_index: int, old_lines: list[str]) -> int:
    """Count the `old_lines` that equal the file's lines from `start_index`, when stripped."""
    file_lines = document.stripped_lines[start_index : start_index + len(old_lines)]
    pairs = document.budget.iterate(zip(file_lines, old_lines, strict=False))
    return sum(file_line == old_line.strip() for file_line, old_line in pairs)


def _find_closest_line(document: EditDocument, old_line: str) -> int | None:
    """Return the index of the line most similar to `old_line`, or None if none is similar."""
    # `SequenceMatcher` is slow, so it compares only the lines that share the most 4-grams.
    old_line = old_line[:_MAX_LINE_UNITS]
    ngrams = {old_line[start : start + 4] for start in range(0, len(old_line), 2)}
    ngram_pattern = re.compile("|".join(map(re.escape, sorted(ngrams, key=len, reverse=True))))
    file_lines = document.stripped_lines

    def estimate_similarity(index: int) -> float:
        file_line = file_lines[index][:_MAX_LINE_UNITS]
        return len(ngram_pattern.findall(file_line)) / (len(old_line) + len(file_line))

    def compute_similarity(index: int) -> float:
        return SequenceMatcher(None, old_line, file_lines[index][:_MAX_LINE_UNITS]).ratio()

    indexes = document.budget.iterate(range(len(file_lines)))
    candidates = heapq.nlargest(_MAX_CANDIDATES, indexes, key=estimate_similarity)
    best_index = max(candidates, key=compute_similarity)
    return best_index if compute_similarity(best_index) >= _MIN_SIMILARITY else None


def _build_excerpt(
    document: EditDocument, start_index: int, old_lines: list[str]
) -> list[tuple[int, str]]:
    """Return the file's lines around the first one from `start_index` that differs."""
    end_index = start_index + len(old_lines)
    file_lines = [line.removesuffix("\r") for line in document.lines[start_index:end_index]]
    old_lines = [line.removesuffix("\r") for line in old_lines]
    differing_indexes = (index for index, line in enumerate(file_lines) if line != old_lines[index])
    if (first_difference := next(differing_indexes, None)) is None:
        return []
    skipped_count = max(0, first_difference - _CONTEXT_LINES)
    file_lines = file_lines[skipped_count:][:_MAX_EXCERPT_LINES]
    old_lines = old_lines[skipped_count:][: 2 * _MAX_EXCERPT_LINES]
    # Align the two lists, so that one missing line does not mark all that follow it.
    file_keys, old_keys = (
        ["".join(line.split()) for line in lines] for lines in (file_lines, old_lines)
    )
    markers = ["!"] * len(file_lines)
    blocks = SequenceMatcher(None, file_keys, old_keys).get_matching_blocks()
    for file_index, old_index, line_count in blocks:
        for offset in range(line_count):
            is_equal = file_lines[file_index + offset] == old_lines[old_index + offset]
            markers[file_index + offset] = " " if is_equal else "~"
    return [
        (start_index + skipped_count + index + 1, markers[index] + _sanitize_line(line))
        for index, line in enumerate(file_lines)
    ]


def _sanitize_line(line: str) -> str:
    """Truncate `line`, and replace the characters that LibreChat's grammar forbids in a quote."""
    if count_utf16_units(line) > _MAX_LINE_UNITS:
        line = truncate_utf16(line, _MAX_LINE_UNITS) + "…"
    return _CONTROL_CHARACTER.sub("\ufffd", line)


def _quote_text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
