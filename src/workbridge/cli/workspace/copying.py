"""`workbridge cp`."""

import os
import re
import sys
from pathlib import Path

import click

from workbridge.cli.client_options import create_async_client, find_default_workdir, url_option
from workbridge.cli.messages import print_notice
from workbridge.cli.workspace.options import (
    WORKSPACE_VARIABLE,
    conversation_option,
    worktree_option,
)
from workbridge.text_input import read_variable
lazy from workbridge.client.transfer.copying import download, upload
lazy from workbridge.event_loop import run_event_loop

# On Windows, `C:` is a drive.
_WORKSPACE_PATH = re.compile(
    ("(?![A-Za-z]:)" if os.name == "nt" else "") + r"([A-Za-z0-9][\w.:-]*|):(.*)", re.DOTALL
)


@click.command(
    epilog="""\b
Examples:
  workbridge cp api:dist/app.whl .
  workbridge cp ./fixtures api:tests/
  workbridge cp :coverage/. ./report      the entries of a directory of the default workspace"""
)
@worktree_option
@conversation_option
@url_option
@click.argument("source")
@click.argument("destination")
def cp(
    worktree: str | None, conversation: str | None, url: str | None, source: str, destination: str
) -> None:
    """Copy a file or a directory from or to a workspace, whose side is written ID:PATH.

    If DESTINATION is a directory or ends in a slash, SOURCE is copied into it. An interrupted
    transfer changes nothing. Write a local path that contains a colon as ./NAME.
    """
    source_match, destination_match = map(_WORKSPACE_PATH.fullmatch, (source, destination))
    if not (match := source_match or destination_match) or (source_match and destination_match):
        raise click.UsageError("Exactly one of SOURCE and DESTINATION must be ID:PATH.")
    if not source or not destination:
        raise click.UsageError("A local path must not be empty.")
    workspace_id, path = match.groups()

    async def copy() -> list[str]:
        async with create_async_client(url) as client:
            workspace = client.workspace(
                find_default_workdir(client, workspace_id or read_variable(WORKSPACE_VARIABLE))[0],
                worktree=worktree,
                conversation=conversation,
            )
            if destination_match:
                return await upload(workspace, source, path)
            is_directory = destination.endswith(("/", os.sep))
            return await download(workspace, path, Path(destination), is_directory=is_directory)

    if skipped_paths := run_event_loop(copy()):
        for skipped_path in skipped_paths:
            print_notice(f"not copied (protected, unreadable or a special file): {skipped_path!r}")
        sys.exit(1)
