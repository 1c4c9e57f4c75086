"""Sends a dispatcher's frames to its worker, after syncing the store where a frame requires it."""

import asyncio
from collections.abc import Callable

from workbridge.gateway.store.database import Database, StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.link.connection import Link
from workbridge.protocol.link import frames
from workbridge.tasks import BackgroundTasks

ACK_BATCH_SECONDS = 0.2


class Outbox:
    def __init__(
        self,
        database: Database,
        tasks: BackgroundTasks,
        on_sync_error: Callable[[StoreError], None],
    ) -> None:
        self.link: Link[frames.ToGateway] | None = None
        self._database = database
        self._tasks = tasks
        self._on_sync_error = on_sync_error
        self._unacknowledged_ids: list[str] = []

    def send(self, frame: frames.Frame) -> None:
        """Send `frame`, or drop it if there is no link: the next handshake reconciles both ends."""
        if self.link:
            self.link.send(frame)

    def send_start(self, operation: OperationRecord, epoch: int) -> None:
        """Send `Start`. For a durable operation, its `dispatched` row is synced to disk first."""
        assert self.link
        assert operation.work is not None
        start = frames.Start(
            operation.id,
            operation.attempt,
            epoch,
            self.link.peer_clock,
            operation.claim,
            operation.via,
            operation.principal,
            operation.timeout_ms,
            operation.work,
            is_owner=bool(operation.by_owner),  # SQLite returns an integer
        )
        if operation.recorded:
            operation.work = None
        if operation.durable:
            self._tasks.spawn(self._send_durable_start(start, operation))
        else:
            self.send(start)

    async def _send_durable_start(self, start: frames.Start, operation: OperationRecord) -> None:
        await self._send_after_sync(start)
        if operation.cancel_requested:  # The worker ignores a `Cancel` that precedes the `Start`.
            self.send(frames.Cancel(operation.id))

    def acknowledge_later(self, operation_id: str) -> None:
        """Add `operation_id` to the next `ResultsAck`. These are batched, as they need a sync."""
        if not self._unacknowledged_ids:
            self._tasks.spawn(self._send_ack_batch())
        self._unacknowledged_ids.append(operation_id)

    async def _send_ack_batch(self) -> None:
        await asyncio.sleep(ACK_BATCH_SECONDS)
        operation_ids, self._unacknowledged_ids = self._unacknowledged_ids, []
        await self._send_after_sync(frames.ResultsAck(operation_ids))

    async def _send_after_sync(self, frame: frames.Frame) -> None:
        try:
            await self._database.sync()
        except StoreError as error:
            self._on_sync_error(error)
        else:
            self.send(frame)
