"""Sets a starting gateway's steady clock to agree with the times that are in its store."""

import asyncio

from workbridge import clock
from workbridge.gateway.store.database import Database
from workbridge.gateway.store.workers import WorkerStore

# A live replica stores a heartbeat at least once a second.
_HEARTBEAT_WAIT_SECONDS = 2.0
_POLL_SECONDS = 0.05


async def adopt_store_clock(database: Database) -> None:
    """Adopt the time of a live replica or else of the server, and never precede an operation."""
    if database.is_shared:
        [(server_time,)] = await database.fetch(
            "SELECT extract(epoch FROM clock_timestamp())::double precision"
        )
        clock.set_time(server_time)
        if replica_time := await _find_different_replica_time(WorkerStore(database)):
            clock.set_time(replica_time)
    for (created_at,) in await database.fetch(
        "SELECT created_at FROM operations ORDER BY id DESC LIMIT 1"
    ):
        if created_at > clock.get_time():
            clock.set_time(created_at)


async def _find_different_replica_time(workers: WorkerStore) -> float | None:
    """Return a live replica's time, if the server's clock has been set since that one started."""
    outliers = {
        gateway_id: seen_at
        for gateway_id, seen_at in (await workers.get_heartbeats()).items()
        if abs(seen_at - clock.get_time()) > _HEARTBEAT_WAIT_SECONDS
    }
    deadline = clock.get_time() + _HEARTBEAT_WAIT_SECONDS
    while outliers and clock.get_time() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
        for gateway_id, seen_at in (await workers.get_heartbeats()).items():
            if outliers.get(gateway_id, seen_at) != seen_at:
                return seen_at
    return None
