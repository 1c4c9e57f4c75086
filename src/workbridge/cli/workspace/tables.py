"""Tables for a terminal. Every cell is plain text: agents choose what their commands say."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from workbridge.cli.messages import escape_control_characters
from workbridge.protocol import change_text
from workbridge.protocol.api.documents import OperationDocument, WorkspaceDocument
from workbridge.protocol.results import ChangeEntry

# Below this width the less important columns are dropped in favour of the command.
MIN_WIDE_COLUMNS = 110
MIN_BLOCKER_COLUMNS = 140


def format_duration(duration: timedelta, *, whole_seconds: bool = False) -> str:
    seconds = max(duration.total_seconds(), 0)
    if seconds < 10 and not whole_seconds:
        return f"{seconds * 1000:.0f}ms" if seconds < 1 else f"{seconds:.1f}s"
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def print_operations(documents: Sequence[OperationDocument]) -> None:
    console = Console()
    if not documents:
        console.print("No operations.")
        return
    now = datetime.now(UTC)
    shows_blockers = console.width >= MIN_BLOCKER_COLUMNS
    rows = [_build_operation_row(document, now, shows_blockers) for document in documents]
    if console.width < MIN_WIDE_COLUMNS:
        hidden_columns = {"STARTED", "WAITED"} | {
            name for name in ("USER", "WORKSPACE") if len({row[name].plain for row in rows}) == 1
        }
        rows = [
            {name: cell for name, cell in row.items() if name not in hidden_columns} for row in rows
        ]
    _print_table(console, rows)


def print_changes(entries: Sequence[ChangeEntry]) -> None:
    console = Console()
    if not entries:
        console.print("No changes.")
        return
    now = datetime.now(UTC)
    rows = [
        {
            "ID": _build_cell(entry.operation_id, "dim"),
            "AGE": _build_cell(format_duration(now - entry.started_at, whole_seconds=True)),
            "CHANGES": _build_cell(change_text.describe_entry_changes(entry), "dim" * entry.undone),
            "COMMAND": _build_cell(change_text.summarize_entry(entry)),
        }
        for entry in entries
    ]
    if console.width < MIN_WIDE_COLUMNS:
        for row in rows:
            del row["AGE"]
    _print_table(console, rows)


def print_workspaces(url: str, workspaces: Sequence[WorkspaceDocument]) -> None:
    console = Console()
    console.print(Text.assemble(("Gateway  ", "bold"), url))
    if not workspaces:
        console.print("No worker has connected.")
    for worker_id in dict.fromkeys(workspace.worker_id for workspace in workspaces):
        worker_workspaces = [
            workspace for workspace in workspaces if workspace.worker_id == worker_id
        ]
        console.print(_format_worker_summary(worker_workspaces[0]), end="\n\n")
        _print_table(console, [_build_workspace_row(workspace) for workspace in worker_workspaces])


def _format_start_time(started_at: datetime, now: datetime) -> str:
    """Return the local time of day, with the date unless it is that of `now`."""
    local_time = started_at.astimezone()
    is_today = local_time.date() == now.astimezone().date()
    return local_time.strftime("%H:%M:%S" if is_today else "%m-%d %H:%M")


def _build_operation_row(
    document: OperationDocument, now: datetime, shows_blocker: bool
) -> dict[str, Text]:
    end = document.finished_at or now
    started = document.started_at
    lane = f"/{document.worktree}" if document.worktree else ""
    tool = "" if document.operation == "execute_command" else f"{document.operation} "
    state = _format_state(document)
    if shows_blocker and document.blocked_by_user:
        state += _build_cell(f" behind {document.blocked_by_user}", "dim")
    return {
        "ID": _build_cell(document.operation_id, "dim"),
        "USER": _build_cell(document.user or document.principal),
        "WORKSPACE": _build_cell(document.workspace_id + lane),
        "STATE": state,
        "STARTED": _build_cell(_format_start_time(started, now) if started else "-"),
        "WAITED": _build_cell(format_duration((started or end) - document.created_at)),
        "RAN": _build_cell(format_duration(end - started) if started else "-"),
        "COMMAND": _build_cell(tool, "dim") + _build_cell(document.summary),
    }


def _format_state(document: OperationDocument) -> Text:
    match document.state:
        case "queued":
            position = f" #{document.queue_position}" if document.queue_position else ""
            return _build_cell(f"queued{position}", "yellow")
        case "running":
            return _build_cell("cancelling" if document.cancel_requested else "running", "cyan")
        case "cancelled":
            return _build_cell("cancelled", "dim")
    return _build_cell(
        document.ending or document.state, "green" if document.ending == "ok" else "red"
    )


def _format_worker_summary(worker: WorkspaceDocument) -> Text:
    if worker.connected:
        link_status = ("online", "green")
    else:
        link_status = ("reconnecting", "yellow") if worker.online else ("offline", "red")
    sandbox = (
        ("no sandbox", "red")
        if worker.sandbox == "none"
        else escape_control_characters(worker.sandbox)
    )
    return Text.assemble(
        ("Worker   ", "bold"),
        *(escape_control_characters(worker.worker_id), ", ", link_status, ", ", sandbox),
        ("\nSlots    ", "bold"),
        f"{worker.slots_in_use} of {worker.slots} in use; ",
        f"{worker.detached_slots_in_use} of {worker.detached_slots} detached",
    )


def _build_workspace_row(workspace: WorkspaceDocument) -> dict[str, Text]:
    tools = {"read": "read_file", "write": "write_file", "commands": "execute_command"}
    return {
        "WORKSPACE": _build_cell(workspace.id),
        "RUNNING": _build_cell(str(workspace.running), "cyan" if workspace.running else "dim"),
        "QUEUED": _build_cell(str(workspace.queued), "yellow" if workspace.queued else "dim"),
        "PORTS": _build_cell(_format_ports(workspace.ports)),
        "ALLOWS": _build_cell(
            ", ".join(name for name in tools if tools[name] in workspace.operations)
        ),
    }


def _format_ports(ports: Sequence[int]) -> str:
    return ",".join([*map(str, ports[:5]), *["…"] * (len(ports) > 5)]) or "-"


def _build_cell(text: str, style: str = "") -> Text:
    return Text().append(escape_control_characters(text), style)


def _print_table(console: Console, rows: Sequence[dict[str, Text]]) -> None:
    """Print `rows`. Only the last column is truncated, so that an id is always complete."""
    *fixed_names, last_name = rows[0]
    columns = [Column(name, no_wrap=True) for name in fixed_names]
    table = Table(
        *columns, Column(last_name, no_wrap=True, ratio=1), box=None, pad_edge=False, expand=True
    )
    for row in rows:
        table.add_row(*row.values())
    console.print(table)
