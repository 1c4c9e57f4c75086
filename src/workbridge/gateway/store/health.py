"""Checks whether the store responds, for `/readyz` and `/metrics`."""

import asyncio

from workbridge.gateway.store.database import Database, StoreError

# Well below Prometheus's default scrape timeout and the driver's own timeout, both 10 s.
PROBE_TIMEOUT_SECONDS = 2.0


class StoreProbe:
    """Concurrent checks share one query, so unauthenticated ones cannot exhaust the pool."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._query_task: asyncio.Task[bool] | None = None

    async def is_reachable(self) -> bool:
        """Return whether a query succeeds within `PROBE_TIMEOUT_SECONDS`."""
        if self._query_task is None or self._query_task.done():
            self._query_task = asyncio.create_task(self._run_query())
        # Not cancelled at the timeout: the driver would wait for the server to confirm that.
        done, _ = await asyncio.wait([self._query_task], timeout=PROBE_TIMEOUT_SECONDS)
        return any(task.result() for task in done)

    async def _run_query(self) -> bool:
        try:
            await self._database.fetch("SELECT 1 FROM gateways LIMIT 1")
        except StoreError:
            return False
        return True
