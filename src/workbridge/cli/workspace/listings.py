"""`workbridge ops` and `status`."""

from typing import get_args

import click

from workbridge.cli.client_options import create_client, json_option, print_json, url_option
from workbridge.protocol.api.documents import State
lazy from workbridge.cli.workspace.tables import print_operations, print_workspaces


@click.command(
    epilog="""\b
Examples:
  workbridge ops --state queued --state running
  workbridge ops -w api -n 200 | jq -r '.operations[].ending'"""
)
@click.option("-w", "--workspace", metavar="ID", help="Only those of this workspace.")
@click.option(
    "--state",
    "states",
    type=click.Choice(get_args(State)),
    multiple=True,
    metavar="STATE",
    help=f"Only those in this state ({', '.join(get_args(State))}). Repeatable.",
)
@click.option(
    "--unsuccessful",
    is_flag=True,
    help="Only those that failed, timed out, crashed or exited non-zero.",
)
@click.option(
    "-n", "--limit", type=click.IntRange(min=1), default=20, metavar="N", help="Default: 20."
)
@click.option("-q", "--quiet", is_flag=True, help="Print only the ids.")
@json_option
@url_option
def ops(
    workspace: str | None,
    states: tuple[State, ...],
    unsuccessful: bool,
    limit: int,
    quiet: bool,
    as_json: bool,
    url: str | None,
) -> None:
    """List operations, newest first."""
    documents = list(
        create_client(url).operations(
            state=states, workspace_id=workspace, unsuccessful=unsuccessful, limit=limit
        )
    )
    if quiet:
        for document in documents:
            click.echo(document.operation_id)
    elif as_json:
        print_json({"operations": documents})
    else:
        print_operations(documents)


@click.command(epilog="\b\nExample:\n  workbridge status | jq '.workspaces[] | {id, queued}'")
@json_option
@url_option
def status(as_json: bool, url: str | None) -> None:
    """Show the workspaces, their slots and their queues."""
    client = create_client(url)
    workspaces = client.workspaces()
    if as_json:
        print_json({"url": client.url, "workspaces": workspaces})
    else:
        print_workspaces(client.url, workspaces)
