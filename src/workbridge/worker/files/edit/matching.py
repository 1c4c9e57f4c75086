"""Finds an edit's old text in a document, with strategies that ignore more and more whitespace.

Every strategy reduces both texts to a sequence of lines or tokens and searches with `str.find`, so
that the time is linear in the size of the file even if it is repetitive.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from workbridge.protocol.results import Strategy
from workbridge.worker.files.edit.document import EditDocument, split_lines
from workbridge.worker.files.edit.indentation import (
    AmbiguousWhitespaceError,
    get_common_prefix,
    get_indent,
    is_inside_indent,
    is_relative_to_first_indent,
)
from workbridge.worker.files.edit.line_endings import LINE_BREAK
from workbridge.worker.files.edit.rewriting import TokenRewriter, rewrite_lines
from workbridge.worker.files.time_budget import TimeBudget

_MAX_LINE_COMPARISONS = 100_000


class TooManyCandidatesError(Exception):
    """Matching would take more than `_MAX_LINE_COMPARISONS`."""


class TextMatch(NamedTuple):
    """The range of a document that matches an edit's old text."""

    start: int
    end: int
    build_replacement: Callable[[], str]
    """Lazy, because most matches of an ambiguous edit are only counted.

    May raise `AmbiguousWhitespaceError`.
    """


def find_matches(
    document: EditDocument, old_text: str, new_text: str, *, tolerant: bool
) -> tuple[Strategy, TextMatch, Iterator[TextMatch]] | None:
    """Return the first strategy that has a match, that match, and its remaining matches.

    Matches ascend by offset and may overlap. Without `tolerant`, only "exact" is tried.
    """
    for strategy, matcher in (_TOLERANT_MATCHERS if tolerant else _EXACT_MATCHERS).items():
        matches = matcher(document, old_text, new_text)
        if first_match := next(matches, None):
            return strategy, first_match, matches
    return None


def _find_offsets(text: str, pattern: str, budget: TimeBudget) -> Iterator[int]:
    """Yield every offset at which `pattern` starts in `text`, overlaps included."""

    def generate_offsets() -> Iterator[int]:
        offset = text.find(pattern)
        while offset >= 0:
            yield offset
            previous_offset, offset = offset, text.find(pattern, offset + 1)
            if 0 < (period := offset - previous_offset) < len(pattern):
                # Overlapping matches recur while the text is periodic, so compare one period only.
                suffix = pattern[-period:]
                while text.startswith(suffix, offset + len(pattern)):
                    yield offset
                    offset += period

    return budget.iterate(generate_offsets())


def _find_sublist(items: list[str], pattern: list[str], budget: TimeBudget) -> Iterator[int]:
    """Yield every index at which `pattern` starts in `items`. No item may contain a newline."""
    text = "\n".join(["", *items, ""])
    index = previous_offset = 0
    for offset in _find_offsets(text, "\n".join(["", *pattern, ""]), budget):
        index += text.count("\n", previous_offset, offset)
        previous_offset = offset
        yield index


def _match_exact(document: EditDocument, old_text: str, new_text: str) -> Iterator[TextMatch]:
    """Match `old_text` as sent. `new_text` gets the file's line endings, unless it edits them."""
    text = document.text
    edits_only_line_endings = old_text != new_text and (
        old_text.replace("\r", "") == new_text.replace("\r", "")
    )
    for offset in _find_offsets(text, old_text, document.budget):
        # A boundary between CR and LF moves before the CR, so that the pair is not split.
        start = offset - (offset > 0 and text.startswith("\r\n", offset - 1))
        end = offset + len(old_text)
        if edits_only_line_endings:
            yield TextMatch(start, end, lambda: new_text)
        else:
            end -= text.startswith("\r\n", end - 1)
            yield TextMatch(start, end, partial(document.adapt_line_endings, start, end, new_text))


def _match_exact_with_whole_indent(
    document: EditDocument, old_text: str, new_text: str
) -> Iterator[TextMatch]:
    """As `_match_exact`, but a match that starts inside an indent must not add lines at it.

    The first line would keep the rest of the file's indent, and the new lines would lack it.
    """
    matches = _match_exact(document, old_text, new_text)
    if not is_relative_to_first_indent(old_text, new_text):
        return matches

    def build_replacement(match: TextMatch) -> str:
        if is_inside_indent(document.text, match.start):
            raise AmbiguousWhitespaceError
        return match.build_replacement()

    return (
        TextMatch(match.start, match.end, partial(build_replacement, match)) for match in matches
    )


def _create_line_match(
    document: EditDocument, first_index: int, line_count: int, old_text: str, new_text: str
) -> TextMatch:
    """Return the match of `line_count` whole lines, starting at the line `first_index`."""
    end_index = first_index + line_count
    start, next_line_start = document.line_starts[first_index], document.line_starts[end_index]
    if old_text.endswith("\n"):
        end = min(next_line_start, len(document.text))
    else:
        end = next_line_start - 1 - document.lines[end_index - 1].endswith("\r")

    def build_replacement() -> str:
        replacement = rewrite_lines(
            document.lines[first_index:end_index],
            split_lines(old_text),
            # The file's own CR is outside the match.
            new_text.removesuffix("\r") if old_text.endswith("\r") else new_text,
            document.get_indent_unit,
        )
        if old_text.endswith("\n") and next_line_start > len(document.text):
            replacement = replacement.removesuffix("\n")  # the file has no final newline
        return document.adapt_line_endings(start, end, replacement)

    return TextMatch(start, end, build_replacement)


def _match_line_trimmed(
    document: EditDocument, old_text: str, new_text: str
) -> Iterator[TextMatch]:
    """Match whole lines, ignoring trailing whitespace."""
    if old_text.isspace():
        return
    budget = document.budget
    old_lines = [line.rstrip() for line in budget.iterate(split_lines(old_text))]
    file_lines = [line.rstrip() for line in budget.iterate(document.lines)]
    for first_index in _find_sublist(file_lines, old_lines, budget):
        yield _create_line_match(document, first_index, len(old_lines), old_text, new_text)


def _match_indentation_flexible(
    document: EditDocument, old_text: str, new_text: str
) -> Iterator[TextMatch]:
    """Match whole lines, ignoring trailing whitespace and the indent that they have in common."""
    if old_text.isspace():
        return
    budget = document.budget
    old_lines = [line.rstrip() for line in budget.iterate(split_lines(old_text))]
    old_indent = get_common_prefix([get_indent(line) for line in budget.iterate(old_lines) if line])
    dedented_lines = [
        (index, line[len(old_indent) :])
        for index, line in budget.iterate(enumerate(old_lines))
        if line
    ]

    comparison_count = 0
    anchor_index, anchor_line = dedented_lines[0]
    stripped_old_lines = [line.lstrip() for line in old_lines]
    for first_index in _find_sublist(document.stripped_lines, stripped_old_lines, budget):
        file_indent = document.lines[first_index + anchor_index].rstrip().removesuffix(anchor_line)
        for index, line in dedented_lines:
            if (comparison_count := comparison_count + 1) > _MAX_LINE_COMPARISONS:
                raise TooManyCandidatesError
            if document.lines[first_index + index].rstrip() != file_indent + line:
                break
        else:
            yield _create_line_match(document, first_index, len(old_lines), old_text, new_text)


def match_whitespace_normalized(
    document: EditDocument, old_text: str, new_text: str
) -> Iterator[TextMatch]:
    """Match two or more tokens with any whitespace between them.

    Whitespace around `old_text` must also surround `new_text` and the match, and is not replaced.
    """
    text, budget = document.text, document.budget
    old_text, new_text = old_text.replace("\r\n", "\n"), new_text.replace("\r\n", "\n")
    leading, trailing = get_indent(old_text), old_text[len(old_text.rstrip()) :]
    old_tokens = old_text.split()
    if not (
        len(old_tokens) > 1
        and new_text.startswith(leading)
        and new_text[len(leading) :].endswith(trailing)
    ):
        return
    inner_new_text = new_text[len(leading) : len(new_text) - len(trailing)]
    leading_newlines, trailing_newlines = leading.count("\n"), trailing.count("\n")

    sent_indent = leading.rpartition("\n")[2]
    rewriter = TokenRewriter(
        old_text.strip(), inner_new_text, sent_indent, document.get_indent_unit
    )

    def create_match(token_start: int, end: int, gap_before: str) -> TextMatch:
        *earlier_lines, indent = LINE_BREAK.split(gap_before)
        file_indent = indent if earlier_lines or len(gap_before) == token_start else None
        start = token_start - len(file_indent or "")

        def build_replacement() -> str:
            replacement = rewriter.rewrite_match(text[token_start:end], file_indent)
            return document.adapt_line_endings(start, end, replacement)

        return TextMatch(start, end, build_replacement)

    tokens = text.split()
    token_starts: list[int] = []
    for first_index in _find_sublist(tokens, old_tokens, budget):
        if not token_starts:
            token_starts = [token.start() for token in budget.iterate(re.finditer(r"\S+", text))]
            token_starts.append(len(text))
        last_index = first_index + len(old_tokens) - 1
        start, end = token_starts[first_index], token_starts[last_index] + len(old_tokens[-1])
        previous_end = (
            token_starts[first_index - 1] + len(tokens[first_index - 1]) if first_index else 0
        )
        gap_before, gap_after = text[previous_end:start], text[end : token_starts[last_index + 1]]
        if (
            (gap_before or not leading)
            and (gap_after or not trailing)
            and gap_before.count("\n") >= leading_newlines
            and gap_after.count("\n") >= trailing_newlines
        ):
            yield create_match(start, end, gap_before)


type _Matchers = dict[Strategy, Callable[[EditDocument, str, str], Iterator[TextMatch]]]

_EXACT_MATCHERS: _Matchers = {"exact": _match_exact}
_TOLERANT_MATCHERS: _Matchers = {
    "exact": _match_exact_with_whole_indent,
    "line-trimmed": _match_line_trimmed,
    "indentation-flexible": _match_indentation_flexible,
    "whitespace-normalized": match_whitespace_normalized,
}
