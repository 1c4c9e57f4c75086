"""Finds the local gateway for `workbridge mcp DIR…`, or starts one that outlives this process.

A user names one directory in each project's MCP settings, and has several projects open. A later
MCP server therefore adds its directories to the running gateway, through the control socket.
"""

import fcntl
import hashlib
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec

from workbridge import Client, NotStarted, WorkbridgeError, state
from workbridge.client.address import read_local_url
from workbridge.client.background import (
    POLL_INTERVAL_SECONDS,
    START_TIMEOUT_SECONDS,
    get_log_file,
    start_up_in_background,
)
from workbridge.client.control import list_running_workers
from workbridge.client.errors import GATEWAY_UNREACHABLE
from workbridge.protocol.api.documents import WorkspaceDocument
from workbridge.protocol.control import AddWorkspace, ChangeReport, Reload
from workbridge.settings import split_named_path


class UpRecord(msgspec.Struct):
    """The content of up.json, which `workbridge up` writes."""

    pid: int
    workspaces: dict[str, str]
    """The root directory of every workspace, by id."""
    settings: dict[str, str] = {}
    """A digest of every effective setting, by name."""
    config: str | None = None
    """The path of the settings file."""
    started_by_mcp: bool = False
    up_flags_digest: str | None = None
    """Identifies the `--up-flags` with which `mcp` started it."""


def ensure_served(
    workspace_arguments: Sequence[str],
    up_flags: Sequence[str],
    check_settings: Callable[[UpRecord], None],
) -> list[str]:
    """Make the local gateway serve `workspace_arguments` (`DIR` or `ID=DIR`); return their ids.

    If no gateway is running, one is started with `up_flags`. Otherwise `check_settings` is called
    first, and raises if that gateway must not be used.
    """
    requested = dict(map(resolve_workspace_argument, workspace_arguments))
    flags_digest = hashlib.sha256(json.dumps(list(up_flags)).encode()).hexdigest()
    lock_path = state.make_private_directory(state.get_state_directory()) / "mcp.lock"
    # Of two servers that start concurrently, the second uses the gateway of the first.
    with lock_path.open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if _fetch_workspaces() is None:
            variables = {state.STARTED_BY_MCP_VARIABLE: flags_digest}
            pid = start_up_in_background([*up_flags, *requested.values()], "/", variables).pid
            message = f"workbridge: started a gateway (pid {pid}, log {get_log_file()})"
            print(message, file=sys.stderr)
        elif record := _read_up_record():
            # With other flags, the new directories would get the old ones' permissions.
            if record.up_flags_digest == flags_digest:
                _update_gateway(requested, check_settings)
            else:
                check_settings(record)
    return _get_workspace_ids(list(requested))


def resolve_workspace_argument(argument: str) -> tuple[Path, str]:
    """Return the real path, and `argument` with that path. MCP clients do not expand `~`."""
    workspace_id, path = split_named_path(argument)
    root = Path(os.path.expanduser(path)).resolve()
    if not root.is_dir():
        raise WorkbridgeError(f"{path} is not a directory")
    return root, f"{workspace_id}={root}" if workspace_id else str(root)


def _update_gateway(
    requested: Mapping[Path, str], check_settings: Callable[[UpRecord], None]
) -> None:
    """Give the running `up` the settings file that a new one would read, and add `requested`."""
    for worker in list_running_workers("up"):
        worker.send_request(Reload(), ChangeReport)
        if not (record := _read_up_record()):
            return
        check_settings(record)
        for root, argument in requested.items():
            if str(root) not in record.workspaces.values():
                worker.send_request(
                    AddWorkspace(argument=argument, should_save=False), ChangeReport
                )
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while not _is_serving(requested):  # The worker's new offer may still be on its way.
        if time.monotonic() > deadline:
            raise WorkbridgeError(f"The gateway did not add the directory: see {get_log_file()}")
        time.sleep(POLL_INTERVAL_SECONDS)


def _is_serving(roots: Iterable[Path]) -> bool:
    record = _read_up_record()
    listed_ids = {workspace.id for workspace in _fetch_workspaces() or ()}
    recorded = record.workspaces.items() if record else ()
    return {Path(root) for name, root in recorded if name in listed_ids}.issuperset(roots)


def _fetch_workspaces() -> list[WorkspaceDocument] | None:
    """Return the workspaces of the local gateway, or None if it is unreachable."""
    if not (url := read_local_url()):
        return None
    try:
        with Client(url, reconnect_timeout=0) as client:
            return client.workspaces()
    except NotStarted as error:
        if error.code != GATEWAY_UNREACHABLE:
            raise
        return None


def _read_up_record() -> UpRecord | None:
    try:
        return msgspec.json.decode(state.get_up_file().read_bytes(), type=UpRecord)
    except FileNotFoundError:
        return None


def _get_workspace_ids(roots: Sequence[Path]) -> list[str]:
    if (record := _read_up_record()) is None:
        raise WorkbridgeError("The local gateway is not a `workbridge up`: omit the directories")
    ids_by_root = {Path(root): workspace_id for workspace_id, root in record.workspaces.items()}
    if missing := [str(root) for root in roots if root not in ids_by_root]:
        commands = "; ".join(f"workbridge workspace add {shlex.quote(root)}" for root in missing)
        raise WorkbridgeError(
            f"The running gateway does not serve {', '.join(missing)}. Run: {commands}"
        )
    return list(dict.fromkeys(ids_by_root[root] for root in roots))
