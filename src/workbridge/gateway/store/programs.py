"""The state of programs and jobs that is not in their operations.

A round is one batch of a program's tool calls, with the client's reply. A delivery lists the
artifacts that a program published. A request id lets a client cancel a program, even before it
starts. A job's cursor is the output position up to which `job wait` has printed.
"""

from typing import NamedTuple

from workbridge import clock
from workbridge.gateway.store.database import RETAINED_RESERVE_FRACTION, Database


class RoundRecord(NamedTuple):
    calls: bytes
    asked_at: float
    digest: str | None
    """The digest of its reply, or None while the round is open."""


class RequestRecord(NamedTuple):
    """The operation that a request id refers to, and whether the request was cancelled."""

    operation_id: str | None
    cancelled: bool


ABANDONED = "abandoned"
"""The digest of a round that was closed without a reply from the client."""


class ProgramStore:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch
        self._database = database

    def is_disk_full(self, byte_count: int) -> bool:
        """Whether `byte_count` bytes would take space that is reserved for freeing the disk."""
        return self._database.is_disk_full(byte_count, RETAINED_RESERVE_FRACTION)

    async def open_round(self, operation_id: str, number: int, calls: bytes) -> None:
        await self._fetch(
            """INSERT INTO rounds (operation_id, number, calls, asked_at) VALUES ($1, $2, $3, $4)
            ON CONFLICT DO NOTHING""",
            operation_id,
            number,
            calls,
            clock.get_time(),
        )

    async def get_round(self, operation_id: str, number: int) -> RoundRecord | None:
        rows = await self._fetch(
            "SELECT calls, asked_at, digest FROM rounds WHERE operation_id = $1 AND number = $2",
            operation_id,
            number,
        )
        return RoundRecord(*rows[0]) if rows else None

    async def close_round(self, operation_id: str, number: int, digest: str, reply: bytes) -> None:
        """Store `reply` and its `digest`, unless the round is already closed."""
        await self._fetch(
            """UPDATE rounds SET digest = $3, reply = $4
            WHERE operation_id = $1 AND number = $2 AND digest IS NULL""",
            operation_id,
            number,
            digest,
            reply,
        )

    async def get_reply(self, operation_id: str, number: int) -> bytes | None:
        rows = await self._fetch(
            "SELECT reply FROM rounds WHERE operation_id = $1 AND number = $2", operation_id, number
        )
        return rows[0][0] if rows else None

    async def set_timeout(self, operation_id: str, timeout_ms: int) -> None:
        await self._fetch(
            "UPDATE operations SET timeout_ms = $2 WHERE id = $1", operation_id, timeout_ms
        )

    async def save_delivery(self, operation_id: str, delivery: bytes) -> None:
        await self._fetch(
            "INSERT INTO deliveries VALUES ($1, $2) ON CONFLICT DO NOTHING", operation_id, delivery
        )

    async def get_delivery(self, operation_id: str) -> bytes | None:
        rows = await self._fetch(
            "SELECT delivery FROM deliveries WHERE operation_id = $1", operation_id
        )
        return rows[0][0] if rows else None

    async def claim_request(self, request_id: str, principal: str) -> bool:
        """Register `request_id` for `principal`. Returns False if it is already registered."""
        rows = await self._fetch(
            """INSERT INTO program_requests (id, principal, created_at) VALUES ($1, $2, $3)
            ON CONFLICT DO NOTHING RETURNING id""",
            request_id,
            principal,
            clock.get_time(),
        )
        return bool(rows)

    async def update_request(
        self, request_id: str, principal: str, operation_id: str | None = None, cancel: bool = False
    ) -> RequestRecord | None:
        """Update a claimed `request_id` and return its record. None unless `principal` owns it."""
        rows = await self._fetch(
            """UPDATE program_requests
            SET operation_id = coalesce(operation_id, $3), cancelled = cancelled OR $4
            WHERE id = $1 AND principal = $2 RETURNING operation_id, cancelled""",
            request_id,
            principal,
            operation_id,
            cancel,
        )
        return RequestRecord(*rows[0]) if rows else None

    async def get_job_cursor(self, operation_id: str) -> int:
        rows = await self._fetch(
            "SELECT position FROM job_cursors WHERE operation_id = $1", operation_id
        )
        return int(rows[0][0]) if rows else 0

    async def advance_job_cursor(self, operation_id: str, position: int) -> None:
        await self._fetch(
            """INSERT INTO job_cursors VALUES ($1, $2) ON CONFLICT (operation_id)
            DO UPDATE SET position = $2 WHERE job_cursors.position < $2""",
            operation_id,
            position,
        )

    async def delete_expired_rows(self, requests_before: float) -> None:
        """Delete old request ids, finished programs' replies, and deleted operations' rows."""
        await self._fetch("DELETE FROM program_requests WHERE created_at < $1", requests_before)
        await self._fetch(
            """UPDATE rounds SET reply = NULL WHERE reply IS NOT NULL AND NOT EXISTS (
                SELECT 1 FROM operations
                WHERE id = operation_id AND (finished_at IS NULL OR status = 'lost'))"""
        )
        for table in "rounds", "deliveries", "job_cursors":
            await self._fetch(
                f"""DELETE FROM {table}
                WHERE NOT EXISTS (SELECT 1 FROM operations WHERE id = operation_id)"""
            )
