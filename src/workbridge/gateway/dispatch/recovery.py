"""Reconciles a dispatcher's memory with the store and with the worker's `Hello`.

A dispatcher starts empty after every reconnection, restart and failover, and nothing is handed
over from its predecessor. So there is no separate crash recovery: this code runs on every
connection. It has two sources:

- The store says which operations are unfinished. It is read again whenever a notification says
  that a request inserted or cancelled an operation, or notifications may have been missed.
- `Hello.retained` says which operations the worker has. Each one holds its lock and its slot
  until the worker reports its end, even if the store does not know it.

Every coroutine here runs inside a step of the dispatcher.
"""

from collections.abc import Awaitable, Callable

from workbridge import clock
from workbridge.gateway.dispatch.live_operations import LiveOperations, OwnershipLostError
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.transitions import (
    GatewayEvent,
    NotRetained,
    OperationEvent,
    build_dispatch_update,
)
from workbridge.gateway.store import Store
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.link import frames


class Recovery:
    def __init__(
        self,
        live_operations: LiveOperations,
        store: Store,
        notifier: ChangeNotifier,
        add_operation: Callable[[OperationRecord], None],
        handle_event: Callable[[OperationRecord, OperationEvent], Awaitable[None]],
    ) -> None:
        self._live_operations = live_operations
        self._by_id = live_operations.by_id
        self._worker = live_operations.worker
        self._store = store
        self._notifier = notifier
        self._add_operation = add_operation
        self._handle_event = handle_event

    async def reload_all(self) -> None:
        """Reconcile every operation that is unfinished in the store or in memory."""
        rows = {
            row.id: row for row in await self._store.operations.list_unfinished(self._worker.id)
        }
        finished_ids = [
            operation.id
            for operation in self._by_id.values()
            if operation.recorded and operation.id not in rows
        ]
        for row in rows.values():
            await self._merge_row(row)
        for operation_id in finished_ids:
            await self.reload_operation(operation_id)

    async def reload_operation(self, operation_id: str) -> None:
        if row := await self._store.operations.get(operation_id):
            await self._merge_row(row)

    async def _merge_row(self, row: OperationRecord) -> None:
        operation = self._by_id.get(row.id)
        if operation is None:
            if not row.ended:
                await self._add_row(row)
        elif row.ended and operation.status == "queued":
            self._live_operations.adopt_final_row(operation, row)
            await self._handle_event(operation, GatewayEvent.REVIEW)
        elif row.ended and not operation.ended:
            raise OwnershipLostError  # The previous owner's last update was committed late.
        elif row.cancel_requested and not operation.cancel_requested:
            operation.cancel_requested = True
            await self._handle_event(operation, GatewayEvent.REVIEW)

    async def _add_row(self, row: OperationRecord) -> None:
        if row.status != "queued":
            row.output_end = await self._store.output.get_end_position(row.id)
        self._add_operation(row)
        # Waiters were notified of the row before it had a queue position.
        self._notifier.wake(row.worker_id, row.id)
        # If it is dispatched, that happened on the link of an earlier dispatcher.
        await self._handle_event(row, GatewayEvent.LINK_LOST)

    async def reconcile_hello(self, hello: frames.Hello) -> list[str]:
        """Rebuild locks and slots from `hello`. Return the retained ids that must be cancelled."""
        retained_by_id = {retained.id: retained for retained in hello.retained}
        for operation in list(self._by_id.values()):
            if operation.id not in retained_by_id:
                await self._handle_event(operation, NotRetained(hello.incarnation))
        self._worker.incarnation = hello.incarnation
        unknown_ids = []
        for retained in retained_by_id.values():
            if not await self._track_retained(retained.id):
                self._live_operations.scheduler.add(retained.id, "", retained.claim, 0, True)
                unknown_ids.append(retained.id)
        return unknown_ids

    async def _track_retained(self, operation_id: str) -> bool:
        """Track an operation that the worker retains. Return False if its result is not needed."""
        operation = self._by_id.get(operation_id)
        if operation and operation.status == "queued":
            # The store was restored to a state from before the dispatch.
            self._live_operations.remove(operation)
            update = build_dispatch_update(operation, self._worker.incarnation, clock.get_time())
            if not await self._store.operations.update(operation, update):
                raise OwnershipLostError
            await self.reload_operation(operation_id)
        if operation_id in self._by_id:
            return True
        row = await self._store.operations.get(operation_id)
        if row is None or row.worker_id != self._worker.id:
            return False
        if row.status != "lost":
            # The gateway that stored its result may have died before it notified anyone.
            self._notifier.publish_change(row)
            return False
        row.output_end = await self._store.output.get_end_position(operation_id)
        self._live_operations.add(row)
        return True
