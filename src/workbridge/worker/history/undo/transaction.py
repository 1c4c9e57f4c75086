"""Runs an undo: plans it, journals the plan, applies it, and rolls it back if a step fails."""

from dataclasses import replace

from workbridge.protocol.results import NotRestored
from workbridge.worker.history.checkout.git_files import parse_git_path
from workbridge.worker.history.checkout.other_worktrees import OtherWorktrees
from workbridge.worker.history.checkout.states import Change, format_path
from workbridge.worker.history.models import (
    ChangeSummary,
    UndoConflictError,
    UndoIncompleteError,
    UndoOutcome,
    UndoPolicy,
)
from workbridge.worker.history.recording.recorder import STORAGE_ERRORS, Recorder, describe_error
from workbridge.worker.history.store.contents import ContentWriter
from workbridge.worker.history.store.entries import Entry, RecordedOperation
from workbridge.worker.history.undo.planner import UndoPlan, UndoPlanner
from workbridge.worker.history.undo.restore import Restorer


def run_undo(
    recorder: Recorder,
    operation: RecordedOperation,
    entry: Entry,
    *,
    since: bool,
    paths: list[bytes] | None,
    dry_run: bool,
    policy: UndoPolicy | None,
) -> UndoOutcome:
    """Revert `entry`, and log that as `operation`. The caller holds the recorder's lock."""
    writer = ContentWriter(recorder.store)
    with recorder.open_tree() as tree:
        tree.grant_access(writable=False)
        worktrees = OtherWorktrees(tree, recorder.checkout)
        planner = UndoPlanner(
            tree, worktrees, writer, recorder.log, entry, since=since, policy=policy
        )
        plan = planner.build_plan(paths)
        if dry_run:
            return _build_result(entry, plan, ChangeSummary())
        undo_id = _journal_plan(recorder, operation, entry, plan, since, paths is not None)
        recorder.has_interrupted_undo = True
        restorer = Restorer(tree, writer, undo_id)
        try:
            restorer.apply_steps(plan.steps, plan.stamps)
        except (*STORAGE_ERRORS, UndoConflictError) as error:
            _roll_back(recorder, restorer, undo_id, plan.steps, error)
            raise
    recorder.has_interrupted_undo = False
    try:
        recorder.synchronize({step.path for step in plan.steps})
        summary = recorder.finish_entry(undo_id, "finished", overlapped=False, warnings=[])
    except STORAGE_ERRORS as error:
        recorder.has_interrupted_undo = True  # The checkout is restored. Only the log is behind.
        summary = ChangeSummary(warnings=(f"not recorded: {describe_error(error)}",))
    return _build_result(entry, plan, summary)


def _journal_plan(
    recorder: Recorder,
    operation: RecordedOperation,
    entry: Entry,
    plan: UndoPlan,
    since: bool,
    is_partial: bool,
) -> int:
    """Log the steps as the undo's changes, durably, before any is applied. Return its entry id."""
    database = recorder.store.database
    with database.open_transaction(sync=True) as connection:
        sequence = database.allocate_sequence()
        undo_id = recorder.log.insert_entry(operation, "undoing", sequence)
        first_id, last_id = (0, 0) if is_partial else (entry.id, undo_id - 1 if since else entry.id)
        recorder.log.update_entry(undo_id, reverts_first_id=first_id, reverts_last_id=last_id)
        recorder.log.insert_changes(connection, undo_id, sequence, plan.steps)
    return undo_id


def _roll_back(
    recorder: Recorder, restorer: Restorer, undo_id: int, steps: list[Change], cause: Exception
) -> None:
    inverse_steps = [
        Change(path, after, before)
        for path, before, after in steps
        if path in restorer.started_paths
    ]
    try:
        restorer.remove_temporary_files(steps)
        if not restorer.resume_steps(inverse_steps):
            recorder.log.delete_entry(recorder.log.get_entry(undo_id))
            recorder.has_interrupted_undo = False
            return
        reason = "some of the restored paths could not be written again"
    except STORAGE_ERRORS as error:
        reason = describe_error(error)
    raise UndoIncompleteError(
        f"Undo stopped half-way ({describe_error(cause)}), and its rollback failed ({reason}). "
        "It is resumed before the next operation in this checkout."
    ) from cause


def _build_result(entry: Entry, plan: UndoPlan, summary: ChangeSummary) -> UndoOutcome:
    restored: list[str] = []
    merged: list[str] = []
    git_paths: list[str] = []
    for path, before, after in plan.steps:
        git_path = parse_git_path(path)
        if (before.is_file or after.is_file) and not (git_path and git_path.is_object):
            paths = git_paths if git_path else merged if path in plan.merged else restored
            paths.append(format_path(path))
    entry_summary = entry.change_summary or ChangeSummary()
    # The undo has left alone whatever the entry lacks.
    gaps = [line for line in entry_summary.warnings if line.startswith("not recorded")]
    return UndoOutcome(
        operation_id=entry.operation_id,
        restored=tuple(restored),
        merged=tuple(merged),
        git_paths=tuple(git_paths),
        not_restored=tuple(
            NotRestored(format_path(path), reason) for path, reason in sorted(plan.skipped.items())
        ),
        overlapped=entry_summary.overlapped,
        changes=replace(summary, warnings=(*gaps, *summary.warnings)),
    )
