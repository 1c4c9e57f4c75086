"""Answers `list_changes`, `diff` and `undo` for one caller in one workdir."""

from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from functools import partial

import msgspec

from workbridge.protocol.errors import Failure, build_unknown_outcome_error
from workbridge.protocol.fields import KIB, MIB
from workbridge.protocol.results import (
    ChangeCounts,
    ChangeEntry,
    ChangeListResult,
    DiffResult,
    UndoResult,
)
from workbridge.protocol.tools import DiffChanges, ListChanges, UndoChanges
from workbridge.threads import run_in_thread
from workbridge.worker.history import models
from workbridge.worker.history.access import WorkdirAccess
from workbridge.worker.history.service import HistoryService
from workbridge.worker.workdir import Workdir

HISTORY_OFF_MESSAGE = "The worker runs with --no-history."

_MAX_PATCH_BYTES = 16 * MIB
_MAX_LIST_BYTES = 256 * KIB
_MAX_ENTRY_PATHS = 20
_ERROR_CODES: dict[type[models.HistoryError], str] = {
    models.EntryNotFoundError: "UNKNOWN_RESOURCE",
    models.EntryExpiredError: "UNKNOWN_RESOURCE",
    models.ForbiddenError: "FORBIDDEN",
    models.CheckoutBusyError: "UNDO_CONFLICT",
    models.UndoConflictError: "UNDO_CONFLICT",
    models.StorageError: "HISTORY_UNAVAILABLE",
}


def count_changes(summary: models.ChangeSummary) -> ChangeCounts | None:
    """Return the `changes` of an operation's document, or None if it changed nothing."""
    if not summary.has_changes:
        return None
    return ChangeCounts(summary.files, summary.added, summary.removed)


class HistoryTools:
    """Every method raises `Failure`, or `ThreadUnavailableError` if it had no effect."""

    def __init__(
        self, service: HistoryService, key: str, workdir: Workdir, requester: models.Requester
    ) -> None:
        self._engine = service.engine
        self._key = key
        self._access = WorkdirAccess(workdir)
        self._requester = requester

    @classmethod
    async def open(
        cls, service: HistoryService | None, workdir: Workdir, requester: models.Requester
    ) -> HistoryTools:
        """Wait for the first scan of `workdir`. `service` is None if history is off."""
        if service is None:
            raise Failure("WORKER_MISMATCH", HISTORY_OFF_MESSAGE)
        checkout = await service.open_checkout(workdir)
        if cause := checkout.preparation.done() and checkout.preparation.result():
            raise Failure("HISTORY_UNAVAILABLE", cause)
        return cls(service, checkout.key, workdir, requester)

    async def list_changes(self, request: ListChanges) -> ChangeListResult:
        """Return the latest entries, newest first."""
        limit = request.max_results
        entries = await _call_engine(
            partial(
                self._engine.list_changes,
                self._key,
                self._requester,
                limit=limit + 1,
                can_read=self._access.can_read,
            )
        )
        listed_entries = _limit_size(map(_convert_entry, entries[:limit]), 2 * MIB)
        return ChangeListResult(
            workspace_id=request.workspace_id,
            entries=listed_entries,
            truncated=len(listed_entries) < len(entries),
        )

    async def diff(self, request: DiffChanges) -> DiffResult:
        """Return one page of the diff."""
        diff = await _call_engine(
            partial(
                self._engine.diff,
                self._key,
                self._requester,
                request.operation_id or None,
                since=request.since,
                paths=request.paths or None,
                stat_only=request.stat,
                cursor=request.cursor,
                max_files=request.max_files,
                max_bytes=_MAX_PATCH_BYTES,
                can_read=self._access.can_read,
            )
        )
        return DiffResult(
            workspace_id=request.workspace_id,
            operation_id=diff.operation_id,
            patch=diff.patch,
            files=list(diff.files),
            git_paths=_limit_size(diff.git_paths),
            overlapped=diff.overlapped,
            next_cursor=diff.next_cursor,
        )

    async def undo(
        self, request: UndoChanges, undo_operation_id: str, parent_operation_id: str | None = None
    ) -> tuple[UndoResult, ChangeCounts | None]:
        """Return the result and the undo's own changes. The caller holds the checkout's lock.

        `parent_operation_id` is the running command that asked for the undo, if any.
        """
        outcome = await _call_engine(
            partial(
                self._engine.undo,
                self._key,
                self._requester,
                request.operation_id or None,
                undo_operation_id=undo_operation_id,
                since=request.since,
                paths=request.paths or None,
                dry_run=request.dry_run,
                parent_operation_id=parent_operation_id,
                policy=self._access,
            )
        )
        result = UndoResult(
            workspace_id=request.workspace_id,
            operation_id=outcome.operation_id,
            dry_run=request.dry_run,
            restored=_limit_size(outcome.restored),
            restored_count=len(outcome.restored),
            merged=_limit_size(outcome.merged),
            merged_count=len(outcome.merged),
            not_restored=_limit_size(outcome.not_restored),
            not_restored_count=len(outcome.not_restored),
            git_paths=_limit_size(outcome.git_paths),
            overlapped=outcome.overlapped,
            warnings=list(outcome.changes.warnings),
        )
        return result, count_changes(outcome.changes)


async def _call_engine[T](function: Callable[[], T]) -> T:
    try:
        return await run_in_thread(function)
    except models.UndoIncompleteError as error:
        raise build_unknown_outcome_error(str(error).removesuffix(".")) from None
    except models.HistoryError as error:
        raise Failure(_ERROR_CODES[type(error)], str(error)) from None


def _limit_size[T](items: Iterable[T], max_bytes: int = _MAX_LIST_BYTES) -> list[T]:
    """Return the first of `items` that together fit in `max_bytes` of JSON."""
    kept_items = []
    for item in items:
        if (max_bytes := max_bytes - len(msgspec.json.encode(item))) < 0:
            break
        kept_items.append(item)
    return kept_items


def _convert_entry(entry: models.HistoryEntry) -> ChangeEntry:
    changes = entry.changes
    return ChangeEntry(
        operation_id=entry.operation_id,
        operation=entry.kind,
        summary=entry.summary,
        principal=entry.principal,
        started_at=datetime.fromtimestamp(entry.started_at, UTC),
        status=entry.status,
        undone=entry.undone,
        overlapped=changes.overlapped,
        git_changed=changes.git_changed,
        files=changes.files,
        added=changes.added,
        removed=changes.removed,
        paths=list(changes.paths[:_MAX_ENTRY_PATHS]),
        warnings=list(changes.warnings),
    )
