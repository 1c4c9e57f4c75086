"""Formats file content and search matches for a model, whose context is limited."""

import re
from collections.abc import Iterable, Sequence

from workbridge.protocol.results import SearchMatch

# Claude Code rejects a tool result of more than 25,000 tokens.
MAX_RESULT_CHARACTERS = 60_000
MAX_LINE_CHARACTERS = 10_000


def fit_lines(lines: Iterable[str]) -> list[str]:
    """Return the leading `lines` that fit in one result, with each long line truncated."""
    fitted_lines, character_count = [], 0
    for line in lines:
        fitted_line = line if len(line) <= MAX_LINE_CHARACTERS else _truncate_line(line)
        if (character_count := character_count + len(fitted_line) + 1) > MAX_RESULT_CHARACTERS:
            break
        fitted_lines.append(fitted_line)
    return fitted_lines


def _truncate_line(line: str) -> str:
    omitted_count = len(line) - MAX_LINE_CHARACTERS
    marker = f"[... {omitted_count} more characters in this line; `run` cut -c shows them]"
    return line[:MAX_LINE_CHARACTERS] + marker


def format_matches(matches: Sequence[SearchMatch]) -> list[str]:
    """Return grep's format: `path:line:text`, `path-line-context`, and `--` between groups."""
    lines: dict[tuple[str, int], str] = {}
    for match in matches:
        context = [*(match.before or ()), match.text, *(match.after or ())]
        for number, text in enumerate(context, match.line - len(match.before or ())):
            if "\0" not in text:
                lines.setdefault((match.path, number), f"{match.path}-{number}-{text}")
        text = "[a match in binary data]" if "\0" in match.text else match.text
        lines[match.path, match.line] = f"{match.path}:{match.line}:{text}"
    has_context = any(match.before is not None for match in matches)
    output_lines: list[str] = []
    for (path, number), line in sorted(lines.items()):
        if has_context and output_lines and (path, number - 1) not in lines:
            output_lines.append("--")
        output_lines.append(line)
    return output_lines


def get_encoding_notes(text: str) -> list[str]:
    """Return a warning if `text` has NUL, U+FFFD or a CR that does not end a line."""
    notes = []
    if re.search("\r[^\r\n]", text):
        notes.append(
            "[The text has CR (carriage return) without LF, as in classic Mac OS line endings. "
            "Only LF ends a line here; to split at CR, `run` tr '\\r' '\\n' < FILE.]"
        )
    if "\0" in text:
        cause = "The text has NUL characters: the file is binary, or UTF-16 with no byte order mark"
    elif "\ufffd" in text:
        cause = (
            "Unless the file stores U+FFFD itself, each U+FFFD replaces bytes that are not UTF-8: "
            "the encoding may be cp1252 (Windows-1252, Latin-1), Shift-JIS or another"
        )
    else:
        return notes
    return [*notes, f"[{cause}. Do not write this text back. To decode the file, `run` iconv.]"]
