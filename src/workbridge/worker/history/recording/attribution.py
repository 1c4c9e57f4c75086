"""Attributes logged changes to operations, also to those that a restart has interrupted."""

import sqlite3
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from workbridge.worker.history.checkout.ignore import IgnoreRules
from workbridge.worker.history.checkout.other_worktrees import OtherWorktrees
from workbridge.worker.history.checkout.states import Change, iterate_ancestors
from workbridge.worker.history.checkout.tree import Tree
from workbridge.worker.history.models import Checkout
from workbridge.worker.history.recording.backlog import Interval
from workbridge.worker.history.store.entries import EXTERNAL_ENTRY_ID, ChangeLog, RecordedOperation

# Maintenance touches the marker once a minute while an operation runs.
MAX_MARKER_AGE_NANOSECONDS = 120 * 10**9
LATE_CHANGES_WARNING = "not recorded: paths that were changed after the worker had stopped"


@dataclass(eq=False, slots=True)
class Recording:
    """The state of an operation between `begin` and `finish`."""

    operation: RecordedOperation
    rules: IgnoreRules | None = None
    entry_id: int | None = None
    overlapped: bool = False
    is_writer: bool = True
    """False once the next scan's changes cannot be its work."""
    has_backlog: bool = False
    max_ctime_ns: int | None = None
    """For an interrupted operation, the latest file time at which it may have been running."""
    root: Path = Path()
    concurrent_roots: set[Path] = field(default_factory=set)
    """The other worktrees of the same repository in which an operation ran at the same time."""
    final_status: str = "finished"
    warnings: list[str] = field(default_factory=list)


def load_interrupted_recordings(log: ChangeLog, marker_path: Path) -> list[Recording]:
    """Return a previous process's unfinished operations. Only those in the marker are writers."""
    recordings = {
        entry.operation_id: Recording(
            RecordedOperation(*entry[1:6]), entry_id=entry.id, is_writer=False
        )
        for entry in log.list_unfinished_entries()
        if entry.status == "running"
    }
    with suppress(msgspec.DecodeError):  # Empty, or torn by a power failure.
        line = marker_path.read_bytes().partition(b"\n")[0]
        for operation in msgspec.json.decode(line, type=list[RecordedOperation]):
            if not log.has_entry(operation):
                recordings[operation.operation_id] = Recording(operation)
            elif recording := recordings.get(operation.operation_id):
                recording.is_writer = True
    max_ctime_ns = marker_path.stat().st_ctime_ns + MAX_MARKER_AGE_NANOSECONDS
    for recording in recordings.values():
        recording.max_ctime_ns = max_ctime_ns
        # The owner may have changed files while no worker was running.
        recording.overlapped, recording.final_status = True, "interrupted"
    return sorted(recordings.values(), key=lambda item: item.operation.started_at)


def _is_changed_after(tree: Tree, path: bytes, ctime_ns: int) -> bool:
    """A deleted `path` has the ctime of its nearest remaining ancestor."""
    for candidate in (path, *iterate_ancestors(path)):
        with suppress(PermissionError):
            if status := tree.get_status(candidate):
                return status.st_ctime_ns > ctime_ns
    return True


def log_changes(
    log: ChangeLog,
    connection: sqlite3.Connection,
    tree: Tree,
    checkout: Checkout,
    interval: Interval[Recording],
    changes: list[Change],
) -> None:
    """Log `changes` as the work of the writer of `interval`, except those of other worktrees."""
    sequence, recording = interval
    worktrees = None
    if recording and recording.concurrent_roots:
        worktrees = OtherWorktrees(tree, checkout, recording.concurrent_roots)
    own_changes, external_changes = [], []
    for change in changes:
        if recording is None or (worktrees and worktrees.is_owner_of(change.path)):
            external_changes.append(change)
        elif recording.max_ctime_ns and _is_changed_after(
            tree, change.path, recording.max_ctime_ns
        ):
            external_changes.append(change)
            if LATE_CHANGES_WARNING not in recording.warnings:
                recording.warnings.append(LATE_CHANGES_WARNING)
        else:
            own_changes.append(change)
            recording.overlapped |= bool(worktrees and worktrees.is_writer_of(change.path))
    log.insert_changes(connection, EXTERNAL_ENTRY_ID, sequence, external_changes)
    if recording and own_changes:
        if recording.entry_id is None:
            recording.entry_id = log.insert_entry(recording.operation, "running", sequence)
        else:
            log.extend_entry(recording.entry_id, sequence)
        log.insert_changes(connection, recording.entry_id, sequence, own_changes)
