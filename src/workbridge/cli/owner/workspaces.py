"""`workspace add`, `remove` and `list`."""

import os

import click

from workbridge.cli.client_options import json_option, print_json
from workbridge.cli.messages import escape_control_characters
from workbridge.cli.owner.options import once_option, request_change, worker_id_option
from workbridge.client.control import find_running_worker
from workbridge.protocol.control import AddWorkspace, ControlStatus, GetStatus, RemoveWorkspace
from workbridge.settings import split_named_path


@click.group()
def workspace() -> None:
    """Add, remove and list the workspaces of the running worker."""


@workspace.command("add")
@click.argument("directory", metavar="[ID=]DIR")
@once_option
@worker_id_option
def add_workspace(directory: str, once: bool, worker_id: str | None) -> None:
    """Serve one more directory. Running commands are not affected."""
    workspace_id, path = split_named_path(directory)
    if not path:
        raise click.BadParameter("the path is empty", param_hint="DIR")
    path = os.path.realpath(os.path.expanduser(path))
    argument = path if workspace_id is None else f"{workspace_id}={path}"
    request_change(worker_id, AddWorkspace(argument=argument, should_save=not once))


@workspace.command("remove")
@click.argument("workspace_id", metavar="ID")
@once_option
@worker_id_option
def remove_workspace(workspace_id: str, once: bool, worker_id: str | None) -> None:
    """Stop serving a workspace. Its files stay, and its running commands continue."""
    request_change(worker_id, RemoveWorkspace(workspace=workspace_id, should_save=not once))


@workspace.command("list")
@json_option
@worker_id_option
def list_workspaces(as_json: bool, worker_id: str | None) -> None:
    """List the workspaces and their directories."""
    status = find_running_worker(worker_id).send_request(GetStatus(), ControlStatus)
    if as_json:
        print_json({"workspaces": status.workspaces, "settingsFile": status.settings_file})
        return
    id_width = max(len(entry.id) for entry in status.workspaces)
    for entry in status.workspaces:
        note = "  (read-only)" if entry.read_only else ""
        directory = escape_control_characters(entry.directory)
        click.echo(f"{entry.id.ljust(id_width)}  {directory}{note}")
