"""The `workers` and `gateways` tables.

One gateway at a time owns a worker and runs its dispatcher. Each change of owner increments the
worker's `epoch`, and a write that names an older epoch matches no row, which fences the old owner.
"""

import time
from dataclasses import dataclass

import msgspec

from workbridge import clock
from workbridge.gateway.store.database import Database, Row
from workbridge.protocol.link.offer import Offer

_COLUMNS = "id, public_key, tenant, holder, epoch, away_since, incarnation, offer"
_offer_decoder = msgspec.json.Decoder(Offer)


@dataclass(slots=True)
class WorkerRecord:
    id: str
    public_key: bytes | None
    """None once revoked."""
    tenant: str | None
    owner_gateway_id: str | None
    """The id of the owning gateway. Its column is `holder`."""
    epoch: int
    away_since: float | None
    """When it disconnected. None while it is connected, and 0 after enrolment or revocation."""
    incarnation: str | None
    """Identifies its journal. Changes whenever the journal may have lost a write."""
    offer: Offer | None
    """Its workspaces, capacity and permissions. None until it first connects with its key."""

    def get_offline_time(self, offline_after_ms: int) -> float:
        """Return the time at which calls stop queueing for it, unless it reconnects."""
        if self.public_key is None or self.offer is None:
            return 0.0
        return (
            float("inf") if self.away_since is None else self.away_since + offline_after_ms / 1000
        )


def _decode_worker(row: Row) -> WorkerRecord:
    *plain_columns, offer = row
    return WorkerRecord(*plain_columns, offer=offer and _offer_decoder.decode(offer))  # type: ignore[misc]


class WorkerStore:
    def __init__(self, database: Database) -> None:
        self._fetch = database.fetch

    async def get_worker(self, worker_id: str) -> WorkerRecord | None:
        rows = await self._fetch(f"SELECT {_COLUMNS} FROM workers WHERE id = $1", worker_id)
        return _decode_worker(rows[0]) if rows else None

    async def list_paired_workers(self) -> list[WorkerRecord]:
        rows = await self._fetch(
            f"SELECT {_COLUMNS} FROM workers WHERE public_key IS NOT NULL ORDER BY id"
        )
        return [_decode_worker(row) for row in rows]

    async def enrol_worker(self, worker_id: str, public_key: bytes, tenant: str | None) -> None:
        """Create the worker or replace its key. This fences its current owner."""
        await self._fetch(
            """INSERT INTO workers (id, public_key, tenant, away_since) VALUES ($1, $2, $3, 0)
            ON CONFLICT (id) DO UPDATE SET public_key = $2, tenant = $3, away_since = 0,
            offer = NULL, holder = NULL, epoch = workers.epoch + 1""",
            worker_id,
            public_key,
            tenant,
        )

    async def revoke_worker(self, worker_id: str) -> None:
        """Delete the worker's key, and fence its current owner."""
        await self._fetch(
            """UPDATE workers SET public_key = NULL, away_since = 0, holder = NULL,
            epoch = epoch + 1 WHERE id = $1""",
            worker_id,
        )

    async def record_owner_change(self, worker_id: str) -> None:
        """Record that, from now on, `worker_id` may be another person's machine."""
        await self._fetch(
            "UPDATE workers SET owner_changed_at = $2 WHERE id = $1", worker_id, time.time()
        )

    async def get_owner_change_time(self, worker_id: str) -> float:
        rows = await self._fetch("SELECT owner_changed_at FROM workers WHERE id = $1", worker_id)
        return rows[0][0] if rows else 0.0

    async def claim_worker(
        self, worker_id: str, epoch: int, gateway_id: str
    ) -> WorkerRecord | None:
        """Make `gateway_id` the owner, or return None if the epoch is no longer `epoch`.

        The worker counts as disconnected until the new owner saves it as connected.
        """
        rows = await self._fetch(
            f"""UPDATE workers SET holder = $3, epoch = epoch + 1,
            away_since = coalesce(away_since, $4)
            WHERE id = $1 AND epoch = $2 RETURNING {_COLUMNS}""",
            worker_id,
            epoch,
            gateway_id,
            clock.get_time(),
        )
        return _decode_worker(rows[0]) if rows else None

    async def save_worker(self, worker: WorkerRecord) -> bool:
        """Store the connection state and offer of `worker`. False if its epoch is outdated."""
        rows = await self._fetch(
            """UPDATE workers SET away_since = $3, incarnation = $4, offer = $5
            WHERE id = $1 AND epoch = $2 RETURNING id""",
            worker.id,
            worker.epoch,
            worker.away_since,
            worker.incarnation,
            worker.offer and msgspec.json.encode(worker.offer),
        )
        return bool(rows)

    async def list_active_workers(self, away_after: float) -> list[tuple[str, int, str | None]]:
        """Return the id, epoch and live owner of each worker that needs a dispatcher.

        That is one that is connected, disconnected after `away_after`, or has unfinished work.
        """
        rows = await self._fetch(
            """SELECT workers.id, epoch, gateways.id FROM workers
            LEFT JOIN gateways ON gateways.id = holder
            WHERE away_since IS NULL OR away_since > $1 OR EXISTS (
                SELECT 1 FROM operations WHERE worker_id = workers.id AND finished_at IS NULL)""",
            away_after,
        )
        return [(row[0], row[1], row[2]) for row in rows]

    async def record_heartbeat(self, gateway_id: str, url: str | None = None) -> None:
        """Record that the gateway is alive, and that other replicas reach it at `url`."""
        await self._fetch(
            """INSERT INTO gateways (id, seen_at, url) VALUES ($1, $2, $3)
            ON CONFLICT (id) DO UPDATE SET seen_at = $2, url = $3""",
            gateway_id,
            clock.get_time(),
            url,
        )

    async def get_gateway_url(self, gateway_id: str | None) -> str | None:
        rows = await self._fetch("SELECT url FROM gateways WHERE id = $1", gateway_id)
        return rows[0][0] if rows else None

    async def get_heartbeats(self) -> dict[str, float]:
        """Return the time of each gateway's last heartbeat, by that gateway's own clock."""
        return {row[0]: row[1] for row in await self._fetch("SELECT id, seen_at FROM gateways")}

    async def remove_gateway(self, gateway_id: str) -> None:
        await self._fetch("DELETE FROM gateways WHERE id = $1", gateway_id)
