"""`workbridge setup`."""

import hashlib
import os
import sys
from importlib import import_module
from pathlib import Path

import click
import msgspec

from workbridge import state
from workbridge.cli.mcp import check_mcp_extra, split_up_flags
from workbridge.cli.messages import escape_control_characters
from workbridge.cli.setup.plan import SetupPlan, SetupRequest

# These need a POSIX system.
lazy from workbridge.cli.setup.client_file import ClientFile, FileRecord
lazy from workbridge.client.mcp.local import resolve_workspace_argument

CLIENT_NAMES = ("claude", "codex", "gemini", "opencode", "cursor", "vscode")
# They locate the gateway and its settings, and some clients do not pass their environment on.
INHERITED_VARIABLES = ("WORKBRIDGE_STATE_DIR", "XDG_STATE_HOME", "XDG_CONFIG_HOME")


@click.command(
    epilog="""\b
Examples:
  workbridge setup claude                in every project
  workbridge setup codex --project       in the current directory only
  workbridge setup gemini --up-flags '--allow-registries'
  workbridge setup claude --remove"""
)
@click.argument("client", type=click.Choice(CLIENT_NAMES, case_sensitive=False))
@click.argument("directories", metavar="[DIR or ID=DIR]...", nargs=-1)
@click.option("--project", is_flag=True, help="Edit the current directory's settings, not yours.")
@click.option("--keep-native", is_flag=True, help="Leave the client's own tools on.")
@click.option("--up-flags", default="", metavar="FLAGS", help="As for `workbridge mcp`.")
@click.option("--dry-run", is_flag=True, help="Print the changes, and write nothing.")
@click.option("--remove", is_flag=True, help="Revert what `setup` changed.")
def setup(
    client: str,
    directories: tuple[str, ...],
    project: bool,
    keep_native: bool,
    up_flags: str,
    dry_run: bool,
    remove: bool,
) -> None:
    """Add the MCP server to a client, and turn off the client's own shell and file tools.

    The server offers each DIR, by default the directory in which the client works. The client's
    other settings and comments are kept.
    """
    if sys.platform == "win32":
        raise click.ClickException("The server needs a worker, so run this in WSL")
    project_directory = Path.cwd() if project else None
    if remove:
        if directories or keep_native or up_flags:
            raise click.UsageError("--remove takes no DIR, --keep-native or --up-flags")
        plan = SetupPlan()
    else:
        request = _build_request(project_directory, directories, keep_native, up_flags)
        plan = import_module(f"{__package__}.clients.{client}").build_plan(request)

    record_path = _get_record_path(client, project_directory)
    records = _read_records(record_path)
    files = _edit_files(plan, records, project_directory)
    if not dry_run and files:
        # Recorded first, so that `--remove` also reverts a run that failed half-way.
        new_records = {str(file.path): file.record for file in files if file.record.edits}
        _write_records(record_path, records | new_records)
        for file in files:
            file.save()
        _write_records(record_path, new_records)

    changed_files = [file for file in files if file.messages]
    for file in changed_files:
        click.echo(f"{'Would change' if dry_run else 'Changed'} {file.path}:")
        for message in file.messages:
            click.echo(f"  {escape_control_characters(message)}")
    if remove and not changed_files:
        scope = f"in {project_directory}" if project else "without --project"
        click.echo(f"Nothing to remove: `workbridge setup {client}` has no changes {scope}.")
    elif not changed_files:
        click.echo(f"Nothing to change: {client} is already set up.")
    if keep_native:
        click.echo("Still on, outside the sandbox: all of the client's own tools.")
    elif plan.remaining_tools:
        click.echo(f"Still on, outside the sandbox: {plan.remaining_tools}")
    for note in plan.notes:
        click.echo(note)
    if changed_files and not dry_run:
        click.echo(f"Restart {client} to apply this.")


def _build_request(
    project: Path | None, directories: tuple[str, ...], keep_native: bool, up_flags: str
) -> SetupRequest:
    check_mcp_extra()
    split_up_flags(up_flags)
    # -P: the working directory is a workspace, from which Python must not import anything.
    command = [sys.executable, "-P", "-m", "workbridge", "mcp"]
    arguments = directories or ([str(project)] if project else [])
    return SetupRequest(
        project=project,
        keep_native=keep_native,
        command=command + [f"--up-flags={up_flags}"] * bool(up_flags),
        directories=[resolve_workspace_argument(argument)[1] for argument in arguments],
        env={
            name: os.path.abspath(os.path.expanduser(value))
            for name in INHERITED_VARIABLES
            if (value := os.environ.get(name))
        },
    )


def _edit_files(
    plan: SetupPlan, records: dict[str, FileRecord], project: Path | None
) -> list[ClientFile]:
    """Return the files of `plan` and `records`, edited in memory."""
    files = []
    for path in dict.fromkeys([*(setting.path for setting in plan.settings), *map(Path, records)]):
        # A repository's symbolic link must not direct the edit to another file of the user's.
        if project and not path.resolve().is_relative_to(project):
            raise state.SetupError(f"{path} links to outside {project}. Nothing was changed.")
        record = records.get(str(path))
        try:
            file = ClientFile(path, record and msgspec.structs.replace(record))
            file.apply_settings([setting for setting in plan.settings if setting.path == path])
        except ValueError as error:
            raise state.SetupError(f"Cannot edit {path}: {error}. Nothing was changed.") from None
        files.append(file)
    return files


def _get_record_path(client: str, project: Path | None) -> Path:
    scope = hashlib.sha256(bytes(project)).hexdigest()[:16] if project else "user"
    return state.get_state_directory() / "setup" / f"{client}-{scope}.json"


def _read_records(path: Path) -> dict[str, FileRecord]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, FileRecord])
    except FileNotFoundError:
        return {}
    except msgspec.DecodeError as error:
        raise state.SetupError(f"Cannot parse {path}: {error}. Delete it to continue.") from None


def _write_records(path: Path, records: dict[str, FileRecord]) -> None:
    if records:
        state.write_private_file(path, msgspec.json.encode(records).decode())
    else:
        path.unlink(missing_ok=True)
