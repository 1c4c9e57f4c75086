"""Tells LibreChat's models about `job` and `changes`, with a line on a command's stderr.

LibreChat writes the tool descriptions itself, so a result is the only channel that needs no prompt.
A hint follows the event that makes it useful, and is rare, because it uses the model's context.
"""

import re
import time

from workbridge.protocol.claims import IsolationKey

# The gateway's principal for a LibreChat JWT. Other clients have these tools in their interface.
LIBRECHAT_PRINCIPAL_PREFIX = "user:"
SLOW_COMMAND_SECONDS = 60.0
# The worker cannot tell conversations apart unless they have worktrees, so a hint is repeated.
REPEAT_SECONDS = 3600.0

JOB_HINT = (
    "workbridge: tip: a command ends at its time limit. For longer work use: "
    "job start 'COMMAND', then: job wait ID"
)
CHANGES_HINT = (
    "workbridge: tip: this command removed or replaced file content. To review your changes use: "
    "changes, changes diff [ID]; to revert one: changes undo [ID]"
)

_USES_JOB = re.compile(r"\bjob\s+(start|wait|logs)\b")
_USES_CHANGES = re.compile(r"\bchanges\s+undo\b")


class CommandHints:
    def __init__(self) -> None:
        self._shown_at: dict[tuple[str, IsolationKey, str], float] = {}

    def select_hints(
        self,
        principal: str,
        key: IsolationKey,
        command: str,
        *,
        run_seconds: float,
        removed_line_count: int,
    ) -> list[str]:
        """Return the hints for a finished `command`, and record that they were shown."""
        if not principal.startswith(LIBRECHAT_PRINCIPAL_PREFIX):
            return []
        hints = []
        if run_seconds >= SLOW_COMMAND_SECONDS and not _USES_JOB.search(command):
            hints.append(JOB_HINT)
        if removed_line_count and not _USES_CHANGES.search(command):
            hints.append(CHANGES_HINT)
        if not hints:
            return hints
        now = time.monotonic()
        self._shown_at = {
            entry: shown_at
            for entry, shown_at in self._shown_at.items()
            if now - shown_at < REPEAT_SECONDS
        }
        hints = [hint for hint in hints if (principal, key, hint) not in self._shown_at]
        self._shown_at |= {(principal, key, hint): now for hint in hints}
        return hints
