"""Builds the message of an `EDIT_CONFLICT`, with as many hints as fit in an error's body.

LibreChat parses the message, so its wording is fixed.
"""

from collections.abc import Callable

from workbridge.protocol.errors import MAX_ERROR_BODY_BYTES, Failure
from workbridge.worker.files.edit.hints import ConflictHint
from workbridge.worker.files.text import get_json_size

# The margin is for the body's other keys, and for counts that gain digits.
_MAX_MESSAGE_BYTES = MAX_ERROR_BODY_BYTES - 192


class ConflictReport:
    """Collects the failed edits of one request that has `edit_count` edits."""

    def __init__(self, edit_count: int) -> None:
        self._edit_count = edit_count
        self._hints: dict[int, ConflictHint] = {}
        self._omitted_count = 0
        self._has_shifted_lines = False

    def add_conflict(
        self, edit_number: int, build_hint: Callable[[], ConflictHint], *, after_changes: bool
    ) -> None:
        """Record a failed edit. `after_changes` is whether an earlier edit applied.

        `build_hint` is slow, so it is not called once the message is full.
        """
        if self._omitted_count:
            self._omitted_count += 1
            return
        self._has_shifted_lines |= after_changes
        self._hints[edit_number] = build_hint()
        if self._is_too_long({}):
            del self._hints[edit_number]
            self._omitted_count = 1

    def raise_if_any(self) -> None:
        """Raise `EDIT_CONFLICT` if an edit failed. Excerpts fill the message's remaining space."""
        if not self._hints:
            return
        excerpt_lengths: dict[int, int] = {}
        for edit_number, hint in self._hints.items():
            excerpt_lengths[edit_number] = len(hint.excerpt)
            while excerpt_lengths[edit_number] and self._is_too_long(excerpt_lengths):
                excerpt_lengths[edit_number] -= 1
        raise Failure("EDIT_CONFLICT", self._format_message(excerpt_lengths))

    def _is_too_long(self, excerpt_lengths: dict[int, int]) -> bool:
        return get_json_size(self._format_message(excerpt_lengths)) > _MAX_MESSAGE_BYTES

    def _format_message(self, excerpt_lengths: dict[int, int]) -> str:
        """`excerpt_lengths` maps an edit's number to how many lines of its excerpt to quote."""
        reasons = {
            edit_number: hint.format_text(excerpt_lengths.get(edit_number, 0))
            for edit_number, hint in self._hints.items()
        }
        if self._edit_count == 1:
            return f"Workspace edit did not apply and nothing was written: {reasons[1]}."
        lines = [
            f"{len(reasons) + self._omitted_count} of {self._edit_count} workspace edits did not "
            "apply, so nothing was written. Every other edit matched.",
            *(f"Edit {edit_number}: {reason}." for edit_number, reason in reasons.items()),
        ]
        if self._omitted_count:
            lines.append(f"{self._omitted_count} more failing edits not shown.")
        if self._has_shifted_lines:
            lines.append("Line numbers account for the earlier edits in this batch.")
        return "\n".join(lines)
