"""Reduces output that was written for a terminal to the text that would remain on its screen."""

import re

# Control sequences (CSI), operating system commands such as hyperlinks (OSC), and short escapes.
_ESCAPE_SEQUENCE = re.compile(
    r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-Z\\^-~])"
)
_MOVE_TO_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G")
# A longer line is not a progress bar, and is not buffered further.
_MAX_PENDING_CHARACTERS = 65_536


class TerminalTextFilter:
    """Removes escape sequences, and text that a carriage return or a backspace overwrites."""

    def __init__(self) -> None:
        self.has_removed_text = False
        """Whether overwritten text was removed. Escape sequences do not count."""
        self._pending_line = ""

    def filter_text(self, text: str) -> str:
        """Return the lines that `text` completes. `render_pending_line` returns the remainder."""
        text = self._pending_line + text
        end = text.rfind("\n") + 1
        if len(text) - end > _MAX_PENDING_CHARACTERS:
            end = max(text.rfind("\r", end, -1), 0) or len(text)
        self._pending_line = text[end:]
        return self._render_text(text[:end])

    def render_pending_line(self) -> str:
        return self._render_text(self._pending_line)

    def _render_text(self, text: str) -> str:
        text = _ESCAPE_SEQUENCE.sub("", _MOVE_TO_FIRST_COLUMN.sub("\r", text))
        if "\r" not in text and "\b" not in text:
            return text
        return "\n".join(map(self._render_line, text.split("\n")))

    def _render_line(self, line: str) -> str:
        """Keep a final CR, which may be a file's CRLF line ending."""
        content = line.rstrip("\r")
        first_part, *other_parts = content.rpartition("\r")[2].split("\b")
        characters = list(first_part)
        for part in other_parts:
            characters[-1:] = part
        visible_text = "".join(characters)
        self.has_removed_text |= visible_text != content.lstrip("\r")
        return visible_text + "\r" * (line != content and visible_text == content)
