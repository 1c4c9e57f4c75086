"""Translates the indentation of an edit's new text to the indentation of the file."""

import operator
from collections import Counter
from collections.abc import Callable, Iterable
from fractions import Fraction
from itertools import pairwise

from workbridge.worker.files.edit.line_endings import LINE_BREAK


class AmbiguousWhitespaceError(Exception):
    """The match does not determine the whitespace of the new text."""


def get_indent(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def get_common_prefix(indents: list[str]) -> str:
    first, last = min(indents), max(indents)
    return next((first[:i] for i, character in enumerate(first) if character != last[i]), first)


def is_inside_indent(text: str, offset: int) -> bool:
    """Whether one or more spaces or tabs, and nothing else, precede `offset` on its line."""
    start = offset
    while start and text[start - 1] in " \t":
        start -= 1
    return start < offset and (not start or text[start - 1] in "\r\n")


def is_relative_to_first_indent(old_text: str, new_text: str) -> bool:
    """Whether later lines of `new_text` depend only on the first indent of `old_text`."""
    first_line, *old_lines = LINE_BREAK.split(old_text.rstrip())
    if not (first_indent := get_indent(first_line)) or first_indent == first_line:
        return False
    old_indents = {get_indent(line) for line in old_lines if line.strip()}
    _, *new_lines = LINE_BREAK.split(new_text.strip())
    new_indents = {get_indent(line) for line in new_lines if line.strip()}
    return bool(new_indents) and (not old_indents or first_indent in new_indents - old_indents)


def detect_indent_unit(lines: Iterable[str]) -> str:
    """Return the most frequent increase of indentation between lines, or "" if there is none."""
    indents = (get_indent(line) for line in lines if line.strip())
    increases = Counter(
        indent.removeprefix(previous)
        for previous, indent in pairwise(indents)
        if indent != previous and indent.startswith(previous)
    )
    return max(increases, key=increases.__getitem__, default="")


def translate_indents(
    indent_pairs: Iterable[tuple[str, str]],
    new_indents: Iterable[str],
    get_file_unit: Callable[[], str],
) -> dict[str, str]:
    """Map each of `new_indents` to an indent of the file.

    `indent_pairs` has the indent in the old text and the indent in the file of each matched line.
    `get_file_unit` returns one level of the file's indentation. Raises `AmbiguousWhitespaceError`.
    """
    pairs = sorted(set(indent_pairs), key=lambda pair: _get_width(pair[0]))
    if all(sent_indent == file_indent for sent_indent, file_indent in pairs):
        return {indent: indent for indent in new_indents}
    for outer, inner in pairwise(pairs):
        if any(map(operator.ge, map(_get_width, outer), map(_get_width, inner), strict=True)):
            raise AmbiguousWhitespaceError  # the old text and the file are nested differently
    mapping = dict(pairs)
    if unknown_indents := set(new_indents) - mapping.keys():
        mapping |= _shift_indents(pairs, unknown_indents) or _scale_indents(
            pairs, unknown_indents, get_file_unit()
        )
    return mapping


def _get_width(indent: str) -> int:
    return len(indent.expandtabs())


def _shift_indents(pairs: list[tuple[str, str]], indents: set[str]) -> dict[str, str] | None:
    """Replace the common prefix, if two or more levels show that nothing else differs."""
    sent_prefix = get_common_prefix([sent_indent for sent_indent, _ in pairs])
    file_prefix = get_common_prefix([file_indent for _, file_indent in pairs])
    if (
        len(pairs) > 1
        and all(
            sent_indent[len(sent_prefix) :] == file_indent[len(file_prefix) :]
            for sent_indent, file_indent in pairs
        )
        and all(indent.startswith(sent_prefix) for indent in indents)
    ):
        return {indent: file_prefix + indent[len(sent_prefix) :] for indent in indents}
    return None


def _scale_indents(
    pairs: list[tuple[str, str]], indents: set[str], file_unit: str
) -> dict[str, str]:
    """Extend the linear function from the sent length of an indent to its length in the file."""
    sent_characters = set("".join([*indents, *(sent_indent for sent_indent, _ in pairs)]))
    file_characters = set("".join([file_unit, *(file_indent for _, file_indent in pairs)]))
    if len(sent_characters) != 1 or len(file_characters) != 1 or not file_unit:
        raise AmbiguousWhitespaceError
    lengths = [(len(sent_indent), len(file_indent)) for sent_indent, file_indent in pairs]
    (sent_base, file_base), (sent_last, file_last) = lengths[0], lengths[-1]
    smallest_step = min(map(len, indents)) - sent_base
    if len(pairs) > 1:
        scale = Fraction(file_last - file_base, sent_last - sent_base)
    else:
        scale = Fraction(len(file_unit), smallest_step)  # that step is assumed to be one level
    offset = file_base - scale * sent_base
    if (
        any(offset + scale * sent_length != file_length for sent_length, file_length in lengths)
        # A line left of the matched ones may be relative to them or to the first column.
        or (smallest_step < 0 and (offset or len(pairs) == 1))
        # Nothing confirms that the assumed level is not an alignment or several levels.
        or (len(pairs) == 1 and sent_characters == file_characters and scale != 1 and offset)
    ):
        raise AmbiguousWhitespaceError
    mapping = {}
    for indent in indents:
        length = offset + scale * len(indent)
        if (length - file_base) % len(file_unit):
            raise AmbiguousWhitespaceError
        mapping[indent] = file_unit[0] * int(length)
    return mapping
