"""The text that an edit applies to, with the indexes that matching and hints share."""

from bisect import bisect_right
from functools import cached_property
from itertools import accumulate

from workbridge.worker.files.edit.indentation import detect_indent_unit
from workbridge.worker.files.edit.line_endings import (
    convert_line_endings,
    copy_line_endings,
    detect_line_ending,
)
from workbridge.worker.files.time_budget import TimeBudget


def split_lines(text: str) -> list[str]:
    """Split at LF only, so each line keeps its CR. A final LF does not start another line."""
    return text.removesuffix("\n").split("\n")


class EditDocument:
    """An immutable text. Its indexes are computed on first use: an exact match needs none."""

    def __init__(self, text: str, budget: TimeBudget) -> None:
        self.text = text
        self.budget = budget
        self._indent_unit: str | None = None

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    @cached_property
    def stripped_lines(self) -> list[str]:
        return [line.strip() for line in self.budget.iterate(self.lines)]

    @cached_property
    def line_starts(self) -> list[int]:
        """The offset of each line, then the offset that a further line would have."""
        return [0, *accumulate(len(line) + 1 for line in self.budget.iterate(self.lines))]

    @cached_property
    def _line_ending(self) -> str | None:
        return detect_line_ending(self.text)

    def get_line_index(self, offset: int) -> int:
        return bisect_right(self.line_starts, offset) - 1

    def get_indent_unit(self) -> str:
        """Return one level of the text's indentation, or "" if it has none."""
        if self._indent_unit is None:
            self._indent_unit = detect_indent_unit(self.budget.iterate(self.lines))
        return self._indent_unit

    def adapt_line_endings(self, start: int, end: int, new_text: str) -> str:
        """Give `new_text` the line endings that the text has from offset `start` to `end`."""
        if self.text.startswith(("\n", "\r\n"), end):
            new_text = new_text.removesuffix("\r")  # the file's own line ending follows
        if "\n" not in new_text:
            return new_text
        if self._line_ending is not None:
            return convert_line_endings(new_text, self._line_ending)
        if "\n" in (matched_text := self.text[start:end]):
            return copy_line_endings(matched_text, new_text)
        index = self.get_line_index(start)
        if self.line_starts[index + 1] > len(self.text):
            index -= 1  # the last line has no ending
        return convert_line_endings(new_text, "\r\n" if self.lines[index].endswith("\r") else "\n")
