"""The tools that show and revert changes. Their docstrings are what the model reads."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import anyio
from mcp.server.mcpserver import Context
from pydantic import Field

from workbridge import AsyncClient, WorkbridgeError
from workbridge.client.mcp.access import (
    MAX_WAIT_SECONDS,
    WorkspaceAccess,
    WorkspaceName,
    translate_errors,
)
from workbridge.protocol import change_text
from workbridge.protocol.api.documents import OperationDocument

MAX_LISTED_FILES = 20
LISTING_TIMEOUT_SECONDS = 3
MAX_DIFF_FILES = 100
MAX_PATCH_CHARACTERS = 40_000

ChangeId = Annotated[
    str | None,
    Field(description="As `run` returned it. Omit it for the latest call that changed something."),
]
Since = Annotated[
    bool, Field(description="Include everything that followed it, the user's own edits too.")
]
PathFilter = Annotated[
    list[str] | None, Field(description="Only these files or directories, relative to the root.")
]


@dataclass(frozen=True)
class McpHistoryTools:
    access: WorkspaceAccess

    async def diff(
        self,
        context: Context,
        operation_id: ChangeId = None,
        since: Since = False,
        paths: PathFilter = None,
        stat: Annotated[bool, Field(description="List the files, with no patch.")] = False,
        workspace: WorkspaceName = None,
    ) -> str:
        """Show what a command, write, edit or undo changed, as a patch. It needs no git."""
        async with translate_errors():
            result = await self.access.get_workspace(context, workspace).diff(
                operation_id or None,
                since=since,
                paths=paths or None,
                stat=stat,
                max_files=MAX_DIFF_FILES,
            )
        lines = [f"Changes {'since' if since else 'of'} {result.operation_id}:"]
        lines += map(change_text.format_file_stat, result.files)
        if result.patch:
            lines.append(result.patch[:MAX_PATCH_CHARACTERS].removesuffix("\n"))
        notes = change_text.list_diff_notes(result, has_patch=not stat)
        if result.next_cursor is not None or len(result.patch) > MAX_PATCH_CHARACTERS:
            notes.append("There is more. Narrow `paths`.")
        return "\n".join(lines + [f"[{note}]" for note in notes])

    async def undo(
        self,
        context: Context,
        operation_id: ChangeId = None,
        since: Since = False,
        paths: PathFilter = None,
        dry_run: Annotated[bool, Field(description="Only report what it would do.")] = False,
        workspace: WorkspaceName = None,
    ) -> str:
        """Revert what a command, write or edit changed, even `rm -rf` or `git reset --hard`.

        Later work is kept: text is merged, and a conflict changes nothing. Without operation_id,
        each call goes one step further back. Ignored directories such as node_modules, and
        anything outside the workspace, are not restored.
        """
        async with translate_errors():
            result = await self.access.get_workspace(context, workspace).undo(
                operation_id or None,
                since=since,
                paths=paths or None,
                dry_run=dry_run,
                queue_timeout=MAX_WAIT_SECONDS,
            )
        return "\n".join(change_text.list_undo_lines(result))


async def list_changed_files(client: AsyncClient, document: OperationDocument) -> list[str]:
    """Return a line for each of the first files that a command changed, and one for the rest."""
    if not (document.changes and document.changes.files):
        return []
    lines: list[str] = []
    # The command's result must be reported even if its worker has gone since.
    with suppress(WorkbridgeError), anyio.move_on_after(LISTING_TIMEOUT_SECONDS):
        diff = await client.workspace(document.workspace_id).diff(
            document.operation_id, stat=True, max_files=MAX_LISTED_FILES
        )
        lines += map(change_text.format_file_stat, diff.files)
    if (unlisted_count := document.changes.files - len(lines)) > 0:
        lines.append(f"[{change_text.format_file_count(unlisted_count)} not listed]")
    return lines
