"""Converts the paths that a model writes to the protocol's form, and suggests existing ones."""

import json
import os
import posixpath
import re
import unicodedata
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from difflib import get_close_matches
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import anyio
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError

from workbridge import AsyncWorkspace, NotStarted, WorkbridgeError
from workbridge.client.mcp.access import WorkspaceAccess, translate_errors
from workbridge.client.mcp.schemas import Schema

PATH_ARGUMENTS = ("path", "paths", "cwd", "after_path")
SUGGESTION_TIMEOUT_SECONDS = 2


async def normalize_path_arguments(
    arguments: dict[str, Any], schema: Schema, access: WorkspaceAccess, context: Context
) -> None:
    """Make the paths in `arguments` relative. An absolute one also selects its `workspace`."""
    is_local = context.request_context.request is None

    async def remove_root(path: str) -> str:
        async with translate_errors():
            documents = await access.get_client(context).workspaces()
        roots = {
            document.id: document.root
            for document in documents
            if document.root
            and access.is_allowed(document.id)
            and arguments.get("workspace", document.id) == document.id
        }
        workspace_id, relative_path = _split_root(path, roots, is_local)
        if "workspace" in schema["properties"]:
            arguments["workspace"] = workspace_id
        return relative_path

    async def normalize_path(value: object) -> object:
        if not isinstance(value, str) or not value:
            return value  # the tool rejects it
        path = unquote(value.removeprefix("file://")) if value.startswith("file:///") else value
        path = posixpath.normpath(path.replace("\\", "/"))
        if path.startswith(("/", "~/")):
            path = await remove_root(path)
        return f"{path}/" if value.endswith("/") else path

    for name in PATH_ARGUMENTS:
        if isinstance(value := arguments.get(name), list):
            arguments[name] = [await normalize_path(item) for item in value]
        elif value is not None:
            arguments[name] = await normalize_path(value)
    if isinstance(glob := arguments.get("glob"), str) and glob.startswith("/"):
        with suppress(ToolError):  # otherwise the slash anchors the pattern
            arguments["glob"] = "/" + await remove_root(glob)


def _split_root(path: str, roots: Mapping[str, str], is_local: bool) -> tuple[str, str]:
    """Return the id of the workspace in `roots` that contains `path`, and the relative path."""
    spellings = [path]
    if is_local:  # the client's own directory may be a symlink to a root
        spellings += [expanded_path := os.path.expanduser(path), os.path.realpath(expanded_path)]
    for spelling in map(PurePosixPath, spellings):
        for workspace_id, root in sorted(roots.items(), key=lambda item: -len(item[1])):
            if spelling.is_relative_to(root):
                return workspace_id, str(spelling.relative_to(root))
    if not roots:  # an unknown workspace, or a worker or gateway that does not report roots
        raise ToolError(
            f"BAD_REQUEST: No workspace is known to contain `{path}`. Give a path relative to the "
            "root.\nNothing was changed."
        )
    locations = "".join(f" The root of `{name}` is {root}." for name, root in roots.items())
    raise ToolError(
        f"BAD_REQUEST: `{path}` is outside the workspace.{locations} Give a path relative to the "
        "root. For a file elsewhere, such as in /tmp, `run` a command.\nNothing was changed."
    )


@asynccontextmanager
async def suggest_paths(workspace: AsyncWorkspace, path: str | None) -> AsyncIterator[None]:
    """Add `path`, and the similar paths that exist, to the message of a `NOT_FOUND` error."""
    try:
        yield
    except NotStarted as error:
        if error.code != "NOT_FOUND" or not path:
            raise
        message = f"{error}: {_quote_path(path)}."
        if "*" in path:
            message += (
                " `path` is literal; `list_files` and `search_text` take a pattern as `glob`."
            )
        elif similar_paths := await _find_similar_paths(workspace, path.rstrip("/")):
            message += f" Similar paths: {', '.join(map(_describe_path, similar_paths))}."
        raise NotStarted(message, error.code) from error


async def _find_similar_paths(workspace: AsyncWorkspace, path: str) -> list[str]:
    """Rank the siblings of `path`, and the files elsewhere with another spelling of its name."""
    parent, name = posixpath.split(unicodedata.normalize("NFC", path))
    name_glob = re.sub(
        "[A-Za-z]",
        lambda letter: f"[{letter[0]}{letter[0].swapcase()}]",
        re.sub("[^A-Za-z0-9.]+", "*", name),
    )
    candidates: list[str] = []
    with anyio.move_on_after(SUGGESTION_TIMEOUT_SECONDS):
        with suppress(WorkbridgeError):
            siblings = await workspace.list_files(parent or None, depth=1, hidden=True)
            candidates += siblings.paths + (siblings.directories or [])
        with suppress(WorkbridgeError):
            candidates += (await workspace.list_files(glob=name_glob, hidden=True)).paths
    paths_by_name: dict[str, dict[str, None]] = {}
    for candidate in candidates:
        paths_by_name.setdefault(_fold_name(candidate), {})[candidate] = None
    names = get_close_matches(_fold_name(name), paths_by_name, cutoff=0.75)
    return [candidate for name in names for candidate in paths_by_name[name]][:5]


def _fold_name(path: str) -> str:
    return unicodedata.normalize("NFKC", PurePosixPath(path).name).casefold()


def _quote_path(path: str) -> str:
    return json.dumps(path, ensure_ascii=False)


def _describe_path(path: str) -> str:
    """Also give the escaped form of a non-ASCII path, whose characters may look like others."""
    return _quote_path(path) + ("" if path.isascii() else f" (in JSON, {json.dumps(path)})")
