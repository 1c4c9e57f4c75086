"""The MCP server's file tools. Each method's docstring is the tool description for the model."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, ConfigDict, Field

from workbridge import AsyncWorkspace, Edit, NotStarted
from workbridge.client.mcp.access import (
    MAX_WAIT_SECONDS,
    WorkspaceAccess,
    WorkspaceName,
    translate_errors,
)
from workbridge.client.mcp.file_text import (
    MAX_LINE_CHARACTERS,
    fit_lines,
    format_matches,
    get_encoding_notes,
)
from workbridge.client.mcp.images import IMAGE_SUFFIXES, read_image
from workbridge.client.mcp.paths import suggest_paths
from workbridge.protocol.operation_types import SEARCH_OPTIONS_FEATURE
from workbridge.protocol.tools import MAX_CONTEXT_LINES, MAX_LISTED_PATHS

FilePath = Annotated[str, Field(description="Relative to the workspace's root, such as src/app.py")]
ScopePath = Annotated[
    str | None,
    Field(description="A directory or file, relative to the root. Omit it for everything."),
]
Glob = Annotated[
    str | None,
    Field(description="Only these files: *.py, src/**/*.{ts,tsx}, or !*.lock for all but those."),
]


class Replacement(BaseModel):
    model_config = ConfigDict(extra="forbid")

    old_text: str = Field(min_length=1, description="Text copied from the file.")
    new_text: str
    replace_all: bool = Field(False, description="Replace every occurrence, not exactly one.")


Replacements = Annotated[list[Replacement], Field(min_length=1, max_length=100)]


@dataclass(frozen=True)
class McpFileTools:
    access: WorkspaceAccess

    async def read_file(
        self,
        context: Context,
        path: FilePath,
        start_line: Annotated[int, Field(ge=1)] = 1,
        max_lines: Annotated[int, Field(ge=1, le=500)] = 500,
        workspace: WorkspaceName = None,
    ) -> list[str | Image]:
        """Read up to 500 lines of a text file, or see a PNG, JPEG, GIF or WebP image.

        If more lines follow, a note says where to continue.
        """
        async with self._use_workspace(context, workspace, path) as target:
            has_image_suffix = path.lower().endswith(IMAGE_SUFFIXES)
            if has_image_suffix and (image := await read_image(target, path)):
                return [image]
            result = await target.read_file(path, start_line=start_line, max_lines=max_lines)
            if "\0" in result.content and not has_image_suffix:
                with suppress(NotStarted):  # the note on binary files follows
                    if image := await read_image(target, path):
                        return [image]
        if result.end_line < start_line:
            return [f"[The file ends before line {start_line}.]"]
        if "\0" in result.content and "\ufffd" in result.content:
            return [
                "[The file has NUL characters and is not UTF-8: it is binary, or UTF-16 with no "
                "byte order mark. To inspect it, `run` file, od or iconv.]"
            ]
        lines = fit_lines(result.content.split("\n"))
        notes = get_encoding_notes(text := "\n".join(lines))
        if max(map(len, lines)) > MAX_LINE_CHARACTERS:
            notes.append("[Long lines are truncated. Do not write this text back.]")
        if result.truncated or start_line + len(lines) <= result.end_line:
            notes.append(_format_continuation_note(f"start_line={start_line + len(lines)}"))
        return [text or "[No text here.]", *notes]

    async def search_text(
        self,
        context: Context,
        query: Annotated[str, Field(description="One line: literal text, unless `regex` is set.")],
        path: ScopePath = None,
        regex: Annotated[
            bool, Field(description="`query` is a regex in ripgrep's syntax.")
        ] = False,
        ignore_case: bool = False,
        glob: Glob = None,
        context_lines: Annotated[
            int, Field(ge=0, le=MAX_CONTEXT_LINES, description="Lines to show around each match.")
        ] = 0,
        max_results: Annotated[int, Field(ge=1, le=200)] = 50,
        workspace: WorkspaceName = None,
    ) -> str:
        """Find the lines that contain a string or match a regular expression, as path:line:text.

        Git-ignored files are skipped, unless `path` names them or their directory.
        """
        async with self._use_workspace(context, workspace, path) as target:
            search = partial(
                target.search_text,
                query,
                path,
                max_results=max_results,
                regex=regex,
                ignore_case=ignore_case,
                glob=glob,
                context_lines=context_lines,
            )
            result = await _call_with_fallback(partial(search, hidden=True, binary=True), search)
        if not result.matches:
            is_like_regex = not regex and re.search(r"\.[*+]|\\\S|\S\|\S|^\^|\$$|\[.-.", query)
            regex_hint = " `query` is literal unless regex=true." if is_like_regex else ""
            return f"[No matches.{regex_hint}{_get_glob_hint(glob)}]"
        lines = fit_lines(all_lines := format_matches(result.matches))
        notes = get_encoding_notes("\n".join(lines))
        if result.truncated or len(lines) < len(all_lines):
            notes.append("[There may be more. Narrow `path`, `glob` or `query`.]")
        return "\n".join(lines + notes)

    async def list_files(
        self,
        context: Context,
        path: ScopePath = None,
        glob: Glob = None,
        depth: Annotated[
            int | None,
            Field(ge=1, description="Levels to list; 1 is like ls. Directories end with /."),
        ] = None,
        after_path: Annotated[str | None, Field(description="Continue after this path.")] = None,
        max_results: Annotated[int, Field(ge=1, le=MAX_LISTED_PATHS)] = 200,
        workspace: WorkspaceName = None,
    ) -> str:
        """List files recursively and in order, or find them by `glob`.

        Git-ignored files are skipped, unless `path` names them or their directory.
        """
        async with self._use_workspace(context, workspace, path) as target:
            listing = partial(
                target.list_files,
                path,
                max_results=max_results,
                after_path=after_path,
                glob=glob,
                depth=depth,
            )
            result = await _call_with_fallback(partial(listing, hidden=True), listing)
        lines = fit_lines(paths := sorted(result.paths + (result.directories or [])))
        if result.truncated or len(lines) < len(paths):
            lines.append(_format_continuation_note(f'after_path="{lines[-1]}"'))
        return "\n".join(lines) or f"[No files.{_get_glob_hint(glob)}]"

    async def write_file(
        self,
        context: Context,
        path: FilePath,
        content: Annotated[str, Field(description="The whole text, at most 1 MiB.")],
        overwrite: Annotated[bool, Field(description="Replace the file if it exists.")] = False,
        workspace: WorkspaceName = None,
    ) -> str:
        """Create a text file and its directories. To change part of a file, use `edit_file`.

        A replaced file keeps its byte order mark and the encoding that the mark selects.
        """
        if path.endswith("/"):
            raise ToolError("`path` must name a file. For a directory, `run` mkdir -p.")
        async with translate_errors():
            result = await self.access.get_workspace(context, workspace).write_file(
                path, content, overwrite=overwrite, queue_timeout=MAX_WAIT_SECONDS
            )
        verb = "Created" if result.created else "Replaced"
        return f"{verb} {result.path} ({result.bytes_written} bytes)."

    async def edit_file(
        self, context: Context, path: FilePath, edits: Replacements, workspace: WorkspaceName = None
    ) -> str:
        """Replace text in a file. The edits apply in order, and all of them or none.

        Each old_text must match exactly once, so include enough surrounding lines. If it
        has no exact match, differences in whitespace are ignored, and new_text gets the
        file's indentation. new_text always gets the file's line endings.
        """
        if all(edit.old_text == edit.new_text for edit in edits):
            raise ToolError("`new_text` equals `old_text`, so nothing was changed.")
        async with self._use_workspace(context, workspace, path) as target:
            result = await target.edit_file(
                path, _convert_edits(edits), tolerant=True, queue_timeout=MAX_WAIT_SECONDS
            )
        lines = [f"Edited {result.path} (now {result.bytes_written} bytes)."]
        lines += [
            f"Edit {number}: {match.occurrences} replaced, by {match.strategy} match."
            for number, match in enumerate(result.matches or [], 1)
            if (match.strategy, match.occurrences) != ("exact", 1)
        ]
        for number, (edit, match) in enumerate(zip(edits, result.matches or [], strict=False), 1):
            is_whitespace_only = edit.old_text.split() == edit.new_text.split()
            if is_whitespace_only and match.strategy != "exact":
                lines.append(
                    f"Edit {number} may have changed nothing, because the file's whitespace was "
                    "kept. To change whitespace, copy `old_text` exactly."
                )
        return "\n".join(lines)

    async def preview_edit(
        self, context: Context, path: FilePath, edits: Replacements, workspace: WorkspaceName = None
    ) -> str:
        """Show the whole file as `edit_file` would leave it. Nothing is written."""
        async with self._use_workspace(context, workspace, path) as target:
            result = await target.preview_edit(path, _convert_edits(edits), tolerant=True)
        lines = fit_lines(all_lines := result.content.split("\n"))
        if omitted_count := len(all_lines) - len(lines):
            lines.append(f"[The edits apply. {omitted_count} more lines are not shown.]")
        return "\n".join(lines)

    @asynccontextmanager
    async def _use_workspace(
        self, context: Context, workspace_id: str | None, path: str | None
    ) -> AsyncIterator[AsyncWorkspace]:
        """Yield the workspace for a call on the existing `path`, and translate its errors."""
        workspace = self.access.get_workspace(context, workspace_id)
        async with translate_errors(), suggest_paths(workspace, path):
            yield workspace


async def _call_with_fallback[T](
    call: Callable[[], Awaitable[T]], fallback: Callable[[], Awaitable[T]]
) -> T:
    """Await `call`, or `fallback` if the worker or the gateway does not know the search options."""
    try:
        return await call()
    except NotStarted as error:
        if SEARCH_OPTIONS_FEATURE not in str(error) and "unknown field" not in str(error):
            raise
    return await fallback()


def _convert_edits(replacements: list[Replacement]) -> list[Edit]:
    return [Edit(edit.old_text, edit.new_text, edit.replace_all) for edit in replacements]


def _get_glob_hint(glob: str | None) -> str:
    """Return advice if `glob` has no wildcard or extension, and so is probably a directory."""
    is_like_directory = glob and re.fullmatch(r"[\w/-]*\w", glob)
    return " `glob` matches files; give a directory as `path`." if is_like_directory else ""


def _format_continuation_note(argument: str) -> str:
    return f"[There is more. Call again with {argument}.]"
