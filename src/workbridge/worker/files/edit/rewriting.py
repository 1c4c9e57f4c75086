"""Builds the replacement for a match whose whitespace differs from the edit's old text.

Whitespace that the new text only repeats from the old text stays as the file has it, and other
lines get the file's indentation.
Where that is not determined, `AmbiguousWhitespaceError` is raised.
"""

import re
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import cached_property
from itertools import accumulate

from workbridge.worker.files.edit.indentation import (
    AmbiguousWhitespaceError,
    get_indent,
    translate_indents,
)
from workbridge.worker.files.edit.line_endings import LINE_BREAK

_MAX_TOKEN_COMPARISONS = 4_000_000
_WHITESPACE = re.compile(r"\s+")


def rewrite_lines(
    file_lines: list[str], old_lines: list[str], new_text: str, get_file_unit: Callable[[], str]
) -> str:
    """Return the replacement for `file_lines`, which match `old_lines` one to one."""
    line_pairs = [
        (old_line.removesuffix("\r"), file_line.removesuffix("\r"))
        for old_line, file_line in zip(old_lines, file_lines, strict=True)
        if old_line.strip()
    ]
    indent_pairs = [
        (get_indent(old_line), get_indent(file_line)) for old_line, file_line in line_pairs
    ]
    new_lines = new_text.replace("\r\n", "\n").split("\n")
    new_indents = [get_indent(line) for line in new_lines if line.strip()]
    if len(indent_pairs) == 1:
        _reject_omitted_indent(indent_pairs[0], new_indents[1:])
    mapping = translate_indents(indent_pairs, new_indents, get_file_unit)
    unchanged_lines = dict(line_pairs)
    return "\n".join(
        unchanged_lines.get(line) or mapping[get_indent(line)] + line.lstrip()
        if line.strip()
        else line
        for line in new_lines
    )


def _reject_omitted_indent(first_pair: tuple[str, str], later_indents: list[str]) -> None:
    """Raise if `later_indents` could be relative either to the first line or to column 0.

    Old text that starts at a line's first token may be dedented as a whole, or only lack the first
    line's indent. `first_pair` is that line's indent in the old text and in the file.
    """
    sent_indent, file_indent = first_pair
    is_omitted = file_indent and not sent_indent
    if (
        is_omitted
        and all(later_indents)
        and any(indent.startswith(file_indent) for indent in later_indents)
    ):
        raise AmbiguousWhitespaceError


def _get_final_indent(whitespace: str) -> str | None:
    """Return what follows the last line break in `whitespace`, or None if it has no line break."""
    *earlier_lines, indent = LINE_BREAK.split(whitespace)
    return indent if earlier_lines else None


class TokenRewriter:
    """Rewrites matches that have the old text's tokens. Gap `i` is between tokens `i` and `i + 1`.

    `old_text` has no whitespace around it. `sent_indent` is the indent that was removed from the
    first line of `old_text` and `new_text`. `get_file_unit` returns one level of the file's indent.
    """

    def __init__(
        self, old_text: str, new_text: str, sent_indent: str, get_file_unit: Callable[[], str]
    ) -> None:
        self._old_text, self._new_text = old_text, new_text
        self._sent_indent = sent_indent
        self._get_file_unit = get_file_unit

    def rewrite_match(self, matched_text: str, file_indent: str | None) -> str:
        """Return the replacement for `file_indent`, which is None in mid-line, and the match."""
        old_gaps, file_gaps = _WHITESPACE.findall(self._old_text), _WHITESPACE.findall(matched_text)
        new_gaps = _WHITESPACE.findall(self._new_text.strip())
        indent_pairs, rewrapped_gaps = [], set()
        for index, (old_gap, file_gap) in enumerate(zip(old_gaps, file_gaps, strict=True)):
            old_indent, matched_indent = _get_final_indent(old_gap), _get_final_indent(file_gap)
            if old_indent is not None and matched_indent is not None:
                indent_pairs.append((old_indent, matched_indent))
            elif old_indent != matched_indent:
                rewrapped_gaps.add(index)

        kept_gaps = self._find_kept_gaps(old_gaps, new_gaps, file_gaps)
        adds_line = any("\n" in gap for index, gap in enumerate(new_gaps) if index not in kept_gaps)
        # Outside brackets, a line break may end a statement or a comment.
        significant_gaps = {index for index in rewrapped_gaps if self._bracket_depths[index] <= 0}
        if significant_gaps and (adds_line or significant_gaps - set(kept_gaps.values())):
            raise AmbiguousWhitespaceError

        leading_gap = get_indent(self._new_text)
        trailing_gap = self._new_text[max(len(self._new_text.rstrip()), len(leading_gap)) :]
        if file_indent is not None:
            leading_gap = "\n" + self._sent_indent + leading_gap
        gaps = dict(
            enumerate(
                [leading_gap, *new_gaps, trailing_gap] if self._new_text.strip() else [leading_gap],
                -1,
            )
        )
        # A final line break with nothing after it is followed by the file's own text.
        new_indents = {
            index: indent
            for index, gap in gaps.items()
            if index not in kept_gaps
            and (indent := _get_final_indent(gap)) is not None
            and (indent or index < len(new_gaps))
        }
        mapping = self._map_indents(indent_pairs, new_indents, file_indent)
        for index, indent in new_indents.items():
            gaps[index] = gaps[index].removesuffix(indent) + mapping[indent]
        gaps |= {index: file_gaps[old_index] for index, old_index in kept_gaps.items()}
        text = gaps[-1] + "".join(token + gaps[i] for i, token in enumerate(self._new_text.split()))
        return text if file_indent is None else text[1:]

    def _map_indents(
        self, pairs: list[tuple[str, str]], new_indents: dict[int, str], file_indent: str | None
    ) -> dict[str, str]:
        """Map each value of `new_indents`, which is keyed by gap, to an indent of the file."""
        if file_indent is not None:
            first_pair = (self._sent_indent, file_indent)
            later_indents = [indent for index, indent in new_indents.items() if index >= 0]
            if not pairs:
                _reject_omitted_indent(first_pair, later_indents)
            elif (
                file_indent
                and not self._sent_indent
                and all(sent == actual for sent, actual in pairs)
            ):
                # Only the first line's indent was omitted.
                if "" in later_indents or new_indents[-1]:
                    raise AmbiguousWhitespaceError
                return {indent: indent or file_indent for indent in new_indents.values()}
            pairs = [first_pair, *pairs]
        return translate_indents(pairs, new_indents.values(), self._get_file_unit)

    def _find_kept_gaps(
        self, old_gaps: list[str], new_gaps: list[str], file_gaps: list[str]
    ) -> dict[int, int]:
        """Map the index of each unchanged gap of the new text to its index in the old text."""
        kept_gaps = {}
        for index, gap in enumerate(new_gaps):
            left, right = self._token_alignment.get(index), self._token_alignment.get(index + 1)
            old_index = left if left is not None else (right or 0) - 1
            if (
                old_index is not None
                and 0 <= old_index < len(old_gaps)
                and old_gaps[old_index] == gap
                and (
                    (left, right) == (old_index, old_index + 1)
                    or not LINE_BREAK.search(gap + file_gaps[old_index])
                )
            ):
                kept_gaps[index] = old_index
        return kept_gaps

    @cached_property
    def _bracket_depths(self) -> list[int]:
        """The number of open brackets after each old token."""
        return list(
            accumulate(
                sum(map(token.count, "([")) - sum(map(token.count, ")]"))
                for token in self._old_text.split()
            )
        )

    @cached_property
    def _token_alignment(self) -> dict[int, int]:
        """Map the index of each new token that equals or replaces an old token to that index."""
        old_tokens, new_tokens = self._old_text.split(), self._new_text.split()
        if len(old_tokens) * len(new_tokens) > _MAX_TOKEN_COMPARISONS:
            raise AmbiguousWhitespaceError
        opcodes = SequenceMatcher(None, old_tokens, new_tokens).get_opcodes()
        return {
            new_start + offset: old_start + offset
            for _, old_start, old_end, new_start, new_end in opcodes
            if old_end - old_start == new_end - new_start
            for offset in range(old_end - old_start)
        }
