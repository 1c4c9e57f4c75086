"""`workbridge changes`, `diff` and `undo`."""

import os
import posixpath
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from workbridge import WorkbridgeError, Workspace
from workbridge.cli.client_options import (
    create_client,
    find_default_workdir,
    json_option,
    print_json,
    url_option,
)
from workbridge.cli.messages import DIFF_COLORS, escape_control_characters, print_notice
from workbridge.cli.workspace.options import (
    workspace_option,
    worktree_option,
)
from workbridge.protocol import change_text
from workbridge.protocol.fields import OPERATION_ID
lazy from workbridge.cli.workspace.tables import print_changes


class PathFilterCommand(click.Command):
    """Passes the arguments after `--` as `paths`, so that a path is never taken for the id."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        index = args.index("--") if "--" in args else len(args)
        remaining_arguments = super().parse_args(ctx, args[:index])
        ctx.params["paths"] = paths = args[index + 1 :]
        # An unset shell variable must not select every path.
        if "--" in args and not (paths and all(paths)):
            ctx.fail("`--` must be followed by at least one path, and by no empty one.")
        return remaining_arguments

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- PATH...]"]


def _validate_id(_context: click.Context, _parameter: click.Parameter, value: str | None) -> Any:
    if value is not None and not re.fullmatch(OPERATION_ID, value):
        raise click.BadParameter(f"{value!r} is not an operation id; paths go after `--`")
    return value


def _checkout_options[F: Callable[..., Any]](command: F) -> F:
    return workspace_option(worktree_option(url_option(command)))


def _selection_options[F: Callable[..., Any]](command: F) -> F:
    since_option = click.option(
        "--since", is_flag=True, help="Include all that followed it, your own edits too."
    )
    id_argument = click.argument(
        "operation_id", metavar="[ID]", required=False, callback=_validate_id
    )
    return since_option(id_argument(_checkout_options(command)))


def _open_checkout(
    url: str | None,
    workspace: str | None,
    worktree: str | None,
    operation_id: str | None = None,
    paths: Sequence[str] = (),
) -> tuple[Workspace, list[str] | None]:
    """Return the checkout to use, and `paths` relative to its root, or None for all paths."""
    client = create_client(url)
    if operation_id and not workspace:
        try:
            document = client.operation(operation_id).poll()
            workspace, worktree = document.workspace_id, document.worktree
        except WorkbridgeError as error:
            if error.code != "UNKNOWN_RESOURCE":  # History outlives the gateway's record.
                raise
    workspace, cwd = find_default_workdir(client, workspace, worktree)
    root_paths = [posixpath.normpath(posixpath.join(cwd or "", path)) for path in paths]
    return client.workspace(workspace, worktree=worktree), root_paths or None


@click.command(epilog="\b\nExample:\n  workbridge changes | jq '.entries[] | {summary, paths}'")
@click.option(
    "-n", "--limit", type=click.IntRange(1, 500), default=20, metavar="N", help="Default: 20."
)
@json_option
@_checkout_options
def changes(
    limit: int, as_json: bool, workspace: str | None, worktree: str | None, url: str | None
) -> None:
    """List the operations that changed files, newest first."""
    checkout, _ = _open_checkout(url, workspace, worktree)
    result = checkout.list_changes(max_results=limit)
    if as_json:
        print_json({"entries": result.entries})
    else:
        print_changes(result.entries)


@click.command(
    cls=PathFilterCommand,
    epilog="""\b
Examples:
  workbridge diff                     the latest operation that changed something
  workbridge diff ID --since -- src   all changes to src from ID on
  workbridge diff ID | git apply -R   a patch is git's""",
)
@click.option("--stat", is_flag=True, help="List the files and their line counts, with no patch.")
@_selection_options
def diff(operation_id: str | None, since: bool, stat: bool, **selection: Any) -> None:
    """Print what an operation changed, as a patch."""
    checkout, paths = _open_checkout(operation_id=operation_id, **selection)
    result = checkout.diff(operation_id, since=since, paths=paths, stat=stat)
    if stat:
        for file in result.files:
            click.echo(escape_control_characters(change_text.format_file_stat(file)))
    elif not sys.stdout.isatty():
        click.echo(result.patch.encode(), nl=False)
    elif result.patch:
        click.echo_via_pager(_color_patch(result.patch), color=not os.environ.get("NO_COLOR"))
    for note in change_text.list_diff_notes(result, has_patch=not stat):
        print_notice(note)


@click.command(
    cls=PathFilterCommand,
    epilog="""\b
Examples:
  workbridge undo                 the latest operation; repeat it to go further back
  workbridge undo ID -- app.py    one file of one operation
  workbridge undo ID --since      return to the state before ID""",
)
@click.option("--dry-run", is_flag=True, help="Show what it would do, and change nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@_selection_options
def undo(
    operation_id: str | None, since: bool, dry_run: bool, as_json: bool, **selection: Any
) -> None:
    """Revert an operation, and keep later work."""
    checkout, paths = _open_checkout(operation_id=operation_id, **selection)
    result = checkout.undo(operation_id, since=since, paths=paths, dry_run=dry_run)
    if as_json:
        print_json(result)
        return
    for line in change_text.list_undo_lines(result):
        click.echo(escape_control_characters(line))


def _color_patch(patch: str) -> Iterator[str]:
    """Yield the lines of `patch` for a terminal, which must not interpret a file's content."""
    is_header = False
    for line in patch.removesuffix("\n").split("\n"):
        is_header = line.startswith("diff --git ") or (is_header and not line.startswith("@@"))
        text = "\t".join(map(escape_control_characters, line.split("\t")))
        color = None if is_header else DIFF_COLORS.get(line[:1])
        yield click.style(text, fg=color, bold=is_header or None) + "\n"
