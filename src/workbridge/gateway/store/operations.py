"""SQL for the `operations` table. Each update is a compare-and-set, so one gateway wins a race."""

from collections.abc import Collection, Sequence
from functools import cache

from msgspec.structs import astuple, replace

from workbridge.gateway.store.database import (
    RECLAIMABLE_RESERVE_FRACTION,
    RETAINED_RESERVE_FRACTION,
    Database,
)
from workbridge.gateway.store.operation_record import (
    OperationRecord,
    OperationUpdate,
    get_first_id_at,
)
from workbridge.gateway.store.text_search import build_search_condition
from workbridge.protocol.lifecycle import TRANSITIONS, Status

MAX_RESERVE_WORK_BYTES = 16 * 1024

_ENCODED_FIELDS = OperationRecord.__struct_encode_fields__
_COLUMNS = _ENCODED_FIELDS[: _ENCODED_FIELDS.index("audit_details") + 1]
# `result`, `work` and `audit_details` are the last three columns, and may be large.
_COLUMNS_WITH_RESULT = ", ".join(_COLUMNS[:-2])
_COLUMNS_WITHOUT_RESULT = ", ".join(_COLUMNS[:-3])
_INSERT_SQL = f"""
    INSERT INTO operations ({", ".join(_COLUMNS)})
    VALUES ({", ".join(f"${number}" for number in range(1, len(_COLUMNS) + 1))})
    ON CONFLICT DO NOTHING
"""
# Sorts after every operation id, all of which start with `op_`.
_ID_UPPER_BOUND = "oq"


@cache
def _build_update_sql(columns: tuple[str, ...], checks_epoch: bool) -> str:
    numbered_columns = enumerate(columns, 5 if checks_epoch else 4)
    assignments = ", ".join(f"{column} = ${number}" for number, column in numbered_columns)
    epoch_condition = "AND $4 = (SELECT epoch FROM workers WHERE workers.id = worker_id)"
    return f"""
        UPDATE operations SET {assignments}
        WHERE id = $1 AND status = $2 AND attempt = $3
        {epoch_condition if checks_epoch else ""}
        {"AND NOT cancel_requested RETURNING work" if "attempt" in columns else ""}
    """


def _get_reserve_fraction(operation: OperationRecord) -> float:
    if not operation.may_use_reserve or len(operation.work or b"") > MAX_RESERVE_WORK_BYTES:
        return 0.0
    return RECLAIMABLE_RESERVE_FRACTION if operation.is_reclaimable else RETAINED_RESERVE_FRACTION


class OperationStore:
    """Records that it returns have no `work`, and those in a list have no `result` either."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def insert(self, operation: OperationRecord) -> bool:
        """Store `operation`. Return False if its principal has used its idempotency key before."""
        work = operation.work or b""
        self._database.check_free_space(len(work), _get_reserve_fraction(operation))
        if operation.has_secret:
            operation.work = self._database.protect_secret(operation.id, work)
        return bool(await self._database.execute(_INSERT_SQL, *astuple(operation)[: len(_COLUMNS)]))

    def would_fit_without_key(self, operation: OperationRecord) -> bool:
        """Whether its key is the only lasting reason for which `operation` lacks disk space."""
        without_key = replace(operation, idempotency_key=None)
        return _get_reserve_fraction(without_key) > _get_reserve_fraction(
            operation
        ) and self._database.is_disk_full(len(operation.work or b""), RETAINED_RESERVE_FRACTION)

    async def get(self, operation_id: str) -> OperationRecord | None:
        rows = await self._database.fetch(
            f"SELECT {_COLUMNS_WITH_RESULT} FROM operations WHERE id = $1", operation_id
        )
        return OperationRecord(*rows[0]) if rows else None

    async def get_by_key(self, principal: str, idempotency_key: str) -> OperationRecord | None:
        rows = await self._database.fetch(
            f"""SELECT {_COLUMNS_WITH_RESULT} FROM operations
            WHERE principal = $1 AND idempotency_key = $2""",
            principal,
            idempotency_key,
        )
        return OperationRecord(*rows[0]) if rows else None

    async def update(
        self, operation: OperationRecord, update: OperationUpdate, epoch: int | None = None
    ) -> tuple[bytes | None] | None:
        """Store `update` and return `(work,)`, or return None if a precondition fails.

        The row must still have the `status` and `attempt` of `operation`, and `epoch`, if given,
        must be the worker's current one. A dispatch (an update that sets `attempt`) also requires
        that no cancellation was requested. `work` is None except for a dispatch.
        """
        assert update["status"] in TRANSITIONS[operation.status], (operation.status, update)
        epochs = () if epoch is None else (epoch,)
        sql = _build_update_sql(tuple(update), bool(epochs))
        arguments = (operation.id, operation.status, operation.attempt, *epochs, *update.values())
        if "attempt" not in update:
            return (None,) if await self._database.execute(sql, *arguments) else None
        rows = await self._database.fetch(sql, *arguments)
        return (rows[0][0],) if rows else None

    async def request_cancel(self, operation_id: str) -> OperationRecord | None:
        """Set `cancel_requested` and return the record, or None if it is unknown or final."""
        rows = await self._database.fetch(
            f"""UPDATE operations SET cancel_requested = TRUE
            WHERE id = $1 AND (finished_at IS NULL OR status = 'lost')
            RETURNING {_COLUMNS_WITH_RESULT}""",
            operation_id,
        )
        return OperationRecord(*rows[0]) if rows else None

    async def request_cancel_all(self, principal: str) -> int:
        """Set `cancel_requested` on the unfinished operations of `principal`, and count them."""
        return await self._database.execute(
            """UPDATE operations SET cancel_requested = TRUE
            WHERE principal = $1 AND finished_at IS NULL AND NOT cancel_requested""",
            principal,
        )

    async def request_cancel_unstarted(self, principal: str, worker_id: str) -> list[str]:
        """Set `cancel_requested` on the unstarted operations of `principal` on `worker_id`.

        Returns their ids, and those of its running operations that already had it set.
        """
        rows = await self._database.fetch(
            """UPDATE operations SET cancel_requested = TRUE
            WHERE principal = $1 AND worker_id = $2 AND finished_at IS NULL
            AND (status <> 'running' OR cancel_requested) RETURNING id""",
            principal,
            worker_id,
        )
        return [row[0] for row in rows]

    async def list_active_principals(self) -> list[tuple[str, str]]:
        """Return each principal and worker id that have an unstarted or cancelled operation."""
        rows = await self._database.fetch(
            """SELECT DISTINCT worker_id, principal FROM operations
            WHERE finished_at IS NULL AND (status <> 'running' OR cancel_requested)"""
        )
        return [(row[1], row[0]) for row in rows]

    async def list_unaudited(self, limit: int) -> list[OperationRecord]:
        """Return ended operations that the audit log lacks, with their `audit_details`."""
        rows = await self._database.fetch(
            f"""SELECT {_COLUMNS_WITHOUT_RESULT}, audit_details FROM operations
            WHERE finished_at IS NOT NULL AND audited_status <> status
            ORDER BY finished_at LIMIT $1""",
            limit,
        )
        return [replace(OperationRecord(*row[:-1]), audit_details=row[-1]) for row in rows]

    async def mark_audited(self, operations: Sequence[OperationRecord]) -> None:
        """Record the `status` with which each of `operations` is in the audit log."""
        for status in {operation.status for operation in operations}:
            operation_ids = [operation.id for operation in operations if operation.status == status]
            placeholders = ", ".join(f"${index + 2}" for index in range(len(operation_ids)))
            await self._database.fetch(
                f"UPDATE operations SET audited_status = $1 WHERE id IN ({placeholders})",
                status,
                *operation_ids,
            )

    async def clear_bound_gateway(self, operation_id: str) -> None:
        await self._database.fetch(
            "UPDATE operations SET tether = NULL WHERE id = $1", operation_id
        )

    async def list_orphan_ids(self) -> list[str]:
        """Return the unfinished operations that are bound to a request on a dead gateway."""
        rows = await self._database.fetch(
            """SELECT id FROM operations
            WHERE finished_at IS NULL AND NOT cancel_requested
            AND tether IS NOT NULL AND tether NOT IN (SELECT id FROM gateways)"""
        )
        return [row[0] for row in rows]

    async def list_unfinished(self, worker_id: str) -> list[OperationRecord]:
        """Return the worker's unfinished operations, oldest first."""
        rows = await self._database.fetch(
            f"""SELECT {_COLUMNS_WITHOUT_RESULT} FROM operations
            WHERE worker_id = $1 AND finished_at IS NULL ORDER BY id""",
            worker_id,
        )
        return [OperationRecord(*row) for row in rows]

    async def count_queued(self, worker_id: str, principal: str) -> tuple[int, int]:
        """Return how many operations wait on the worker: in total, and for `principal`.

        Suspension is not stored, so every operation that is dispatched to a conversation worktree
        and has not reported its start counts as waiting.
        """
        rows = await self._database.fetch(
            """SELECT count(*), count(*) FILTER (WHERE principal = $2) FROM operations
            WHERE worker_id = $1 AND finished_at IS NULL
            AND (status = 'queued' OR (status = 'dispatched' AND instance <> ''))""",
            worker_id,
            principal,
        )
        return rows[0][0], rows[0][1]

    async def list_page(
        self,
        column_values: dict[str, str],
        statuses: Collection[Status],
        before_id: str | None,
        limit: int,
        containing: str = "",
        *,
        unsuccessful: bool = False,
        changed: bool = False,
    ) -> list[OperationRecord]:
        """Return up to `limit` operations that are older than `before_id`, newest first.

        They match `column_values`, whose keys must be trusted column names, have one of `statuses`
        unless that is empty, and have `containing` in their summary, ignoring case. `unsuccessful`
        selects those that ended neither `ok` nor cancelled, and `changed` those with `changes`.
        """
        conditions = [f"{column} = ${number}" for number, column in enumerate(column_values, 3)]
        values = list(column_values.values())
        if containing:
            condition, arguments = build_search_condition("summary", containing, len(values) + 3)
            conditions.append(condition)
            values += arguments
        if unsuccessful:
            conditions.append("ending <> 'ok' AND status <> 'cancelled'")
        if changed:
            conditions.append("changes IS NOT NULL")
        if statuses:
            conditions.append(f"status IN ({', '.join(map(repr, sorted(statuses)))})")
            if {"queued", "dispatched", "running"}.issuperset(statuses):
                conditions.append("finished_at IS NULL")  # selects a partial index
        rows = await self._database.fetch(
            f"""SELECT {_COLUMNS_WITHOUT_RESULT} FROM operations
            WHERE id < $1 AND {" AND ".join(conditions)} ORDER BY id DESC LIMIT $2""",
            before_id or _ID_UPPER_BOUND,
            limit,
            *values,
        )
        return [OperationRecord(*row) for row in rows]

    async def list_ids_finished_before(self, timestamp: float, limit: int) -> list[str]:
        """Operations that the audit log lacks are omitted."""
        rows = await self._database.fetch(
            """SELECT id FROM operations
            WHERE id < $1 AND finished_at < $2 AND audited_status = status ORDER BY id LIMIT $3""",
            get_first_id_at(timestamp),
            timestamp,
            limit,
        )
        return [row[0] for row in rows]

    async def list_reclaimable(
        self, finished_before: float, expired_before: float, limit: int
    ) -> list[OperationRecord]:
        """Return the oldest operations that may be deleted to free space.

        These are the reclaimable ones that ended before `finished_before`, and any that ended
        before `expired_before`. Only those that the audit log lacks have `audit_details`.
        """
        rows = await self._database.fetch(
            f"""SELECT {_COLUMNS_WITHOUT_RESULT},
                CASE WHEN audited_status <> status THEN coalesce(audit_details, $4) END
            FROM operations WHERE id < $5 AND (finished_at < $2 OR (finished_at < $1
                AND idempotency_key IS NULL AND via = 'execute' AND status <> 'lost'))
            ORDER BY id LIMIT $3""",
            *(finished_before, expired_before, limit, b"", get_first_id_at(finished_before)),
        )
        return [replace(OperationRecord(*row[:-1]), audit_details=row[-1]) for row in rows]

    async def delete(self, operation_id: str) -> None:
        await self._database.fetch("DELETE FROM operations WHERE id = $1", operation_id)
