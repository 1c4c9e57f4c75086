"""Copies ended operations to the audit log, off the path of any request, and expires entries.

A stored operation carries its `audit_details`, and is not deleted until it has been copied, so a
crash loses no entry. A synchronous read has no lasting row, so its entry waits in memory. So does
that of an operation whose row is deleted on a full disk.
"""

import asyncio
import logging
import math
import time
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec

from workbridge import clock, logs
from workbridge.gateway.operations.views import convert_timestamp, decode_changes
from workbridge.gateway.settings import AuditSettings
from workbridge.gateway.store import Store
from workbridge.gateway.store.audit import (
    MAX_BATCH_SIZE,
    AuditRow,
    build_event_row,
    build_row,
    get_id_prefix,
)
from workbridge.gateway.store.database import OUTPUT_RESERVE_FRACTION, StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.api.accounts import AuditDetails, AuditEntry
from workbridge.protocol.fields import MIB
from workbridge.protocol.lifecycle import STATES
from workbridge.protocol.operation_types import summarize_work
from workbridge.protocol.tools import MAX_COMMAND_BYTES, ChangeSelection, ExecuteCommand
from workbridge.protocol.work import Work

MAX_BUFFERED_ROWS = 50_000
MAX_BUFFERED_DETAILS_BYTES = 32 * MIB
SIZE_CHECK_INTERVAL_SECONDS = 3600.0


def encode_audit_details(work: Work) -> bytes:
    """Return an `AuditDetails` as JSON. It omits file contents, stdin and variables."""
    if isinstance(work, ExecuteCommand):
        command = summarize_work(work)  # Only a program can exceed `MAX_COMMAND_BYTES`.
        details = AuditDetails(
            command=command[:MAX_COMMAND_BYTES],
            is_truncated=len(command) > MAX_COMMAND_BYTES,
            cwd=work.cwd or None,
        )
    elif isinstance(work, ChangeSelection):
        details = AuditDetails(
            paths=work.paths or [], target_operation_id=work.operation_id or None
        )
    else:
        details = AuditDetails(
            paths=[getattr(work, "path", None) or "."], query=getattr(work, "query", None)
        )
    return msgspec.json.encode(details)


def _encode_summary(operation: OperationRecord) -> bytes:
    """Return the details of an operation that an earlier release stored, with only a summary."""
    match operation.name:
        case "execute_command":
            details = AuditDetails(command=operation.summary, is_truncated=True)
        case "search_text":
            details = AuditDetails(query=operation.summary)
        case _:
            details = AuditDetails(paths=[operation.summary])
    return msgspec.json.encode(details)


def build_operation_row(operation: OperationRecord) -> AuditRow:
    """A `lost` operation whose result arrives later gets a second entry, next to the first."""
    entry = AuditEntry(
        time=clock.convert_to_datetime(operation.created_at),
        event="operation",
        principal=operation.principal,
        user=operation.user_name,
        worker_id=operation.worker_id,
        operation_id=operation.id,
        operation=operation.name,
        workspace_id=operation.workspace_id,
        workspace_instance_id=operation.instance or None,
        worktree=operation.worktree or None,
        via=operation.via,
        started_at=convert_timestamp(operation.started_at),
        finished_at=convert_timestamp(operation.finished_at),
        state=STATES[operation.status],
        ending=operation.ending,
        changes=decode_changes(operation),
    )
    id_suffix = operation.id[-16:] + ("0" if operation.status == "lost" else "1")
    entry_id = get_id_prefix(entry.time.timestamp()) + id_suffix
    return build_row(entry_id, entry, operation.audit_details or _encode_summary(operation))


def _build_dropped_row(dropped_count: int) -> AuditRow:
    cause = f"{dropped_count} entries were dropped while the database was unavailable or full"
    return build_event_row("entries_dropped", cause=cause)


def _get_details_size(row: AuditRow | OperationRecord) -> int:
    return len((row.audit_details if isinstance(row, OperationRecord) else row.details) or b"")


class AuditLog:
    def __init__(self, settings: AuditSettings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._buffered_rows: deque[AuditRow | OperationRecord] = deque()
        """A read becomes a row only when it is stored, so that its response does not wait."""
        self._buffered_details_bytes = 0
        self._dropped_count = 0
        self._flush_lock = asyncio.Lock()
        self._next_size_check_at = -math.inf
        self._size_check_threshold = 0

    def record_end(self, operation: OperationRecord) -> None:
        """Buffer the entry of `operation`, if it is a read that leaves no row to copy."""
        if not operation.recorded:
            self.buffer_operation(operation)

    def buffer_operation(self, operation: OperationRecord) -> None:
        """Record `operation`, which has ended and has no row, with the next flush."""
        self._buffer_row(msgspec.structs.replace(operation, work=None, result=None))

    def buffer_event(self, event: str, **fields: Any) -> None:
        """Record `event` with the next flush. `fields` are those of `AuditEntry`."""
        self._buffer_row(build_event_row(event, **fields))

    def _buffer_row(self, row: AuditRow | OperationRecord) -> None:
        byte_count = self._buffered_details_bytes + _get_details_size(row)
        if len(self._buffered_rows) < MAX_BUFFERED_ROWS and byte_count < MAX_BUFFERED_DETAILS_BYTES:
            self._buffered_rows.append(row)
            self._buffered_details_bytes = byte_count
        else:
            self._dropped_count += 1

    async def flush(self) -> None:
        """Store the entry of every operation that has ended. Raises `StoreError`."""
        operations = self._store.operations
        async with self._flush_lock:
            for _ in range(0, len(self._buffered_rows), MAX_BATCH_SIZE):
                rows = [
                    build_operation_row(row) if isinstance(row, OperationRecord) else row
                    for row in islice(self._buffered_rows, MAX_BATCH_SIZE)
                ]
                await self._append_rows(rows)
                for _ in rows:
                    self._buffered_details_bytes -= _get_details_size(self._buffered_rows.popleft())
                await asyncio.sleep(0)  # SQLite calls never yield to the event loop.
            if dropped_count := self._dropped_count:
                await self._append_rows([_build_dropped_row(dropped_count)])
                self._dropped_count -= dropped_count
            while ended := await operations.list_unaudited(MAX_BATCH_SIZE):
                await self._append_rows([build_operation_row(operation) for operation in ended])
                await operations.mark_audited(ended)
                if len(ended) < MAX_BATCH_SIZE:
                    break
                await asyncio.sleep(0)

    async def _append_rows(self, rows: list[AuditRow]) -> None:
        # The rest of the reserve is for the calls that can free the disk.
        byte_count = sum(row.size for row in rows)
        self._store.database.check_free_space(byte_count, OUTPUT_RESERVE_FRACTION)
        await self._store.audit.append_rows(rows)

    async def close(self) -> None:
        """Flush, and record how many buffered entries are lost if the disk is full."""
        await self.try_flush()
        if dropped_count := self._dropped_count + len(self._buffered_rows):
            with suppress(StoreError):
                await self._store.audit.append_rows([_build_dropped_row(dropped_count)])

    async def try_flush(self) -> None:
        """As `flush`, but a database that is down or full is not an error."""
        with suppress(StoreError):
            await self.flush()

    async def delete_expired(self) -> None:
        """Delete the entries beyond `audit_days`, and the oldest beyond `max_audit_bytes`."""
        audit, max_bytes = self._store.audit, self._settings.max_audit_bytes
        # Entries have wall times. A wall clock that was set forward must not expire them.
        now = min(time.time(), clock.get_time())
        await audit.delete_before(get_id_prefix(now - self._settings.audit_days * 86400))
        # The size check reads every row, so it runs only hourly or after substantial growth.
        is_due = time.monotonic() >= self._next_size_check_at
        if not is_due and audit.bytes_written <= self._size_check_threshold:
            return
        threshold = audit.bytes_written + max_bytes // 16
        if cutoff_id := await audit.find_size_cutoff(max_bytes):
            logs.log_event("audit_trimmed", logging.WARNING, max_audit_bytes=max_bytes)
            await audit.delete_before(cutoff_id)
        self._next_size_check_at = time.monotonic() + SIZE_CHECK_INTERVAL_SECONDS
        self._size_check_threshold = threshold
