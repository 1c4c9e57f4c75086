"""`requests`, `allow` and `deny`."""

import os
import time

import click

from workbridge.cli.client_options import json_option, print_json
from workbridge.cli.messages import DIFF_COLORS, escape_control_characters
from workbridge.cli.owner.options import once_option, request_change, worker_id_option
from workbridge.client.control import find_running_worker
from workbridge.protocol.control import (
    ApprovalRequestDocument,
    ApprovalRequestList,
    Decide,
    ListRequests,
)

WATCH_POLL_SECONDS = 0.5

_workspace_option = click.option("-w", "--workspace", metavar="ID", help="Only for this workspace.")


@click.command()
@_workspace_option
@click.option(
    "--watch", is_flag=True, help="Print new requests as they arrive, and let connections wait."
)
@json_option
@worker_id_option
def requests(workspace: str | None, watch: bool, as_json: bool, worker_id: str | None) -> None:
    """List what agents were refused: hosts, ports, masked files and quarantined changes."""
    worker = find_running_worker(worker_id)
    request = ListRequests(workspace=workspace, is_watching=watch)
    print_listing = print_json if as_json else _print_requests
    listing = worker.send_request(request, ApprovalRequestList)
    print_listing(listing)
    while watch:
        known_ids = {document.id for document in listing.requests}
        time.sleep(WATCH_POLL_SECONDS)
        listing = worker.send_request(request, ApprovalRequestList)
        if added := [document for document in listing.requests if document.id not in known_ids]:
            print_listing(ApprovalRequestList(added, listing.evicted))


@click.command(
    epilog="""\b
Examples:
  workbridge allow req-3fa9c1          a request, for the workspace that made it
  workbridge allow -w api example.org  a host, for one workspace
  workbridge allow :5432               a port of this machine
  workbridge allow --write ~/data      a path"""
)
@click.argument("target")
@_workspace_option
@once_option
@click.option("--write", is_flag=True, help="Let commands also change the path.")
@worker_id_option
def allow(
    target: str, workspace: str | None, once: bool, write: bool, worker_id: str | None
) -> None:
    """Allow TARGET, without a restart: a request's id, a host, :PORT or a path."""
    request = Decide(
        target=target,
        is_allowed=True,
        cwd=os.getcwd(),
        workspace=workspace,
        should_save=not once,
        is_writable=write,
    )
    request_change(worker_id, request)


@click.command()
@click.argument("target")
@_workspace_option
@once_option
@worker_id_option
def deny(target: str, workspace: str | None, once: bool, worker_id: str | None) -> None:
    """Refuse TARGET, or revoke its approval: a request's id, a host, :PORT or a path."""
    request = Decide(
        target=target, is_allowed=False, cwd=os.getcwd(), workspace=workspace, should_save=not once
    )
    request_change(worker_id, request)


def _print_requests(listing: ApprovalRequestList) -> None:
    if not listing.requests:
        click.echo("No requests.")
        return
    workspace_width = max(len(document.workspace_id) for document in listing.requests)
    kind_width = max(len(document.kind) for document in listing.requests)
    for document in listing.requests:
        columns = [
            click.style(document.id, bold=True),
            document.workspace_id.ljust(workspace_width),
            document.kind.replace("_", " ").ljust(kind_width),
            escape_control_characters(document.target),
        ]
        click.echo("  ".join(columns) + _format_notes(document))
        for line in document.diff.removesuffix("\n").split("\n") if document.diff else ():
            text = escape_control_characters(line.expandtabs(4))
            click.echo("    " + click.style(text, fg=DIFF_COLORS.get(line[:1])))
    if listing.evicted:
        click.echo(f"Newer requests have displaced {listing.evicted} others.")
    click.echo("Decide with `workbridge allow ID` or `workbridge deny ID`.")


def _format_notes(document: ApprovalRequestDocument) -> str:
    notes = [f"{document.count} times"] if document.count > 1 else []
    notes += ["waiting"] if document.waiting else []
    return f"  ({', '.join(notes)})" if notes else ""
