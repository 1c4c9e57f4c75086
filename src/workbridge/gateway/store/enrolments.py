"""The `enrolments` table: the machines that users have approved in LibreChat's browser flow."""

import time
from typing import NamedTuple

from workbridge.gateway.store.database import Database

# How long an expired enrolment that was never redeemed is kept.
RETENTION_SECONDS = 24 * 3600


class EnrolmentRecord(NamedTuple):
    worker_id: str
    contract: bytes
    """The message that the machine must sign."""
    public_key: bytes
    tenant: str
    expires_at: float
    revoked: bool = False


class EnrolmentStore:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def insert_enrolment(self, enrolment: EnrolmentRecord) -> None:
        """Store `enrolment`, unless its worker id belongs to a worker or another enrolment."""
        await self._fetch(
            """DELETE FROM enrolments
            WHERE expires_at < $1 AND worker_id NOT IN (SELECT id FROM workers)""",
            time.time() - RETENTION_SECONDS,
        )
        await self._fetch(
            """INSERT INTO enrolments SELECT $1, $2, $3, $4, $5, $6
            WHERE NOT EXISTS (SELECT 1 FROM workers WHERE id = $1) ON CONFLICT DO NOTHING""",
            *enrolment,
        )

    async def get_enrolment(self, worker_id: str) -> EnrolmentRecord | None:
        rows = await self._fetch(
            f"SELECT {', '.join(EnrolmentRecord._fields)} FROM enrolments WHERE worker_id = $1",
            worker_id,
        )
        return EnrolmentRecord(*rows[0]) if rows else None

    async def revoke_enrolment(self, worker_id: str) -> None:
        await self._fetch("UPDATE enrolments SET revoked = TRUE WHERE worker_id = $1", worker_id)
