"""Converts an edit's new text to the line endings of the text that it replaces."""

import re

LINE_BREAK = re.compile(r"\r\n?|\n")
_LF_OR_CRLF = re.compile(r"\r?\n")


def detect_line_ending(text: str) -> str | None:
    """Return the only line ending in `text`, "" if it has none, or None if it has LF and CRLF."""
    if "\n" not in text:
        return "\r" if "\r" in text else ""
    if "\r\n" not in text:
        return "\n"
    return "\r\n" if text.count("\r\n") == text.count("\n") else None


def convert_line_endings(text: str, line_ending: str) -> str:
    return text.replace("\r\n", "\n").replace("\n", line_ending) if line_ending else text


def copy_line_endings(matched_text: str, new_text: str) -> str:
    """Give each line of `new_text` the ending of its counterpart in `matched_text`.

    A line with no counterpart gets the ending of the preceding line.
    """
    endings: list[str] = _LF_OR_CRLF.findall(matched_text)
    *new_lines, last_line = _LF_OR_CRLF.split(new_text)
    if len(new_lines) != len(endings):
        ending_by_line = dict(zip(_LF_OR_CRLF.split(matched_text), endings, strict=False))
        ending = endings[0]
        endings = [ending := ending_by_line.get(line, ending) for line in new_lines]
    return "".join(map(str.__add__, new_lines, endings, strict=True)) + last_line
