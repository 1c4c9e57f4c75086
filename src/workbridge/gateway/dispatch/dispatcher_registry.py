"""The dispatchers of the workers that this gateway owns, and the transfer of that ownership.

Every worker in use has one owning gateway, which runs its dispatcher: the gateway to which it last
connected or, if that one died, the first to adopt it. A change of owner increments the worker's
epoch, which fences the previous owner's writes. Other gateways pass work to the owner by storing
it and publishing a notification.
"""

import secrets
from contextlib import suppress

from workbridge import clock
from workbridge.disk import get_boot_id
from workbridge.gateway.dispatch.dispatcher import TAKEOVER_REASON, Dispatcher
from workbridge.gateway.dispatch.live_operations import LiveOperations
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.rpc_server import RpcHandler
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store import Store
from workbridge.gateway.store.database import StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.gateway.store.workers import WorkerRecord
from workbridge.tasks import BackgroundTasks

REVOKED_REASON = "this worker was revoked or paired again; run `workbridge pair` with a new code"


def get_boot_suffix() -> str:
    """Return the suffix of the id of every gateway that started since this machine booted."""
    return get_boot_id()[:8]


class DispatcherRegistry:
    def __init__(
        self,
        settings: GatewaySettings,
        store: Store,
        notifier: ChangeNotifier,
        rpc_handler: RpcHandler,
    ) -> None:
        self.gateway_id = f"gw_{secrets.token_hex(8)}_{get_boot_suffix()}"
        self._settings = settings
        self._store = store
        self._notifier = notifier
        self._rpc_handler = rpc_handler
        self._by_worker_id: dict[str, Dispatcher] = {}
        self._tasks = BackgroundTasks()
        self._closed = False
        store.database.subscribe_to_notices(self._handle_notification, self.reload_all)

    def get_dispatcher(self, worker_id: str) -> Dispatcher | None:
        """Return the worker's dispatcher, or None if this gateway does not own the worker."""
        dispatcher = self._by_worker_id.get(worker_id)
        return None if dispatcher is None or dispatcher.retired else dispatcher

    def list_dispatchers(self) -> list[Dispatcher]:
        return [dispatcher for dispatcher in self._by_worker_id.values() if not dispatcher.retired]

    async def get_worker(self, worker_id: str) -> WorkerRecord | None:
        dispatcher = self.get_dispatcher(worker_id)
        return dispatcher.worker if dispatcher else await self._store.workers.get_worker(worker_id)

    def is_online(self, worker: WorkerRecord) -> bool:
        """Return whether calls for `worker` are accepted. It may be briefly disconnected."""
        return clock.get_time() < worker.get_offline_time(self._settings.offline_after_ms)

    async def load_live_operations(self, worker: WorkerRecord) -> LiveOperations:
        """Return the worker's queue for reading: its dispatcher's, or a snapshot of the store."""
        if dispatcher := self.get_dispatcher(worker.id):
            return dispatcher.live_operations
        snapshot = LiveOperations(worker, self._store, self._notifier)
        for operation in await self._store.operations.list_unfinished(worker.id):
            snapshot.add(operation)
        return snapshot

    def admit(self, operation: OperationRecord) -> None:
        """Pass a new operation to its worker's dispatcher, on whichever gateway that runs."""
        if dispatcher := self.get_dispatcher(operation.worker_id):
            dispatcher.admit(operation)
        if operation.recorded:
            self._notifier.publish_change(operation)

    def notify_dispatcher(self, operation: OperationRecord) -> None:
        """Make the worker's dispatcher, on whichever gateway, reload the row of `operation`."""
        if dispatcher := self.get_dispatcher(operation.worker_id):
            dispatcher.reload_operation(operation.id)
        self._notifier.publish_change(operation)

    async def take_over(self, worker_id: str, epoch: int) -> Dispatcher | None:
        """Become the worker's owner. Return its new dispatcher, or None if `epoch` is outdated."""
        worker = await self._store.workers.claim_worker(worker_id, epoch, self.gateway_id)
        previous = self.get_dispatcher(worker_id)
        if worker is None or self._closed or (previous and previous.worker.epoch > worker.epoch):
            return None
        if previous:
            previous.retire("the worker connected again")
        dispatcher = self._by_worker_id[worker_id] = Dispatcher(
            worker, self._settings, self._store, self._notifier, self._rpc_handler
        )
        self._notifier.publish(worker_id)
        return dispatcher

    async def enrol_worker(self, worker_id: str, public_key: bytes, tenant: str | None) -> None:
        await self._store.workers.enrol_worker(worker_id, public_key, tenant)
        await self._apply_key_change(worker_id)

    async def revoke_worker(self, worker_id: str) -> None:
        await self._store.credentials.delete_pairings(worker_id)
        await self._store.enrolments.revoke_enrolment(worker_id)
        await self._store.workers.revoke_worker(worker_id)
        await self._apply_key_change(worker_id)

    async def _apply_key_change(self, worker_id: str) -> None:
        """Close the link that used the previous key. A new dispatcher fails its operations."""
        await self._retire_if_superseded(worker_id)
        if worker := await self._store.workers.get_worker(worker_id):
            await self.take_over(worker_id, worker.epoch)
        await self._store.database.sync()

    async def reconcile_ownership(self) -> None:
        """Adopt the workers that no live gateway owns, and release those that another one took."""
        away_after = clock.get_time() - self._settings.offline_after_ms / 1000
        for worker_id, epoch, owner_id in await self._store.workers.list_active_workers(away_after):
            dispatcher = self.get_dispatcher(worker_id)
            if dispatcher and dispatcher.worker.epoch < epoch:
                await self._retire_if_superseded(worker_id)
            elif dispatcher is None and owner_id in (None, self.gateway_id):
                await self.take_over(worker_id, epoch)

    async def _retire_if_superseded(self, worker_id: str) -> None:
        dispatcher = self.get_dispatcher(worker_id)
        worker = await self._store.workers.get_worker(worker_id) if dispatcher else None
        if dispatcher and worker and worker.epoch > dispatcher.worker.epoch:
            key_changed = worker.public_key != dispatcher.worker.public_key
            dispatcher.retire(REVOKED_REASON if key_changed else TAKEOVER_REASON, final=key_changed)

    async def _try_retire_if_superseded(self, worker_id: str) -> None:
        with suppress(StoreError):  # `reconcile_ownership` repeats the check.
            await self._retire_if_superseded(worker_id)

    def _handle_notification(self, notification: str) -> None:
        """Process what `ChangeNotifier.publish` sent on another gateway."""
        worker_id, _, operation_id = notification.partition(" ")
        self._notifier.wake(worker_id, operation_id)
        if dispatcher := self.get_dispatcher(worker_id):
            if operation_id:
                dispatcher.reload_operation(operation_id)
            else:
                self._tasks.spawn(self._try_retire_if_superseded(worker_id))

    def reload_all(self) -> None:
        """Make every dispatcher and waiter read the store, as notifications may have been lost."""
        for dispatcher in self.list_dispatchers():
            dispatcher.reload_all()
            self._tasks.spawn(self._try_retire_if_superseded(dispatcher.worker.id))
        self._notifier.wake_all()

    async def close(self) -> None:
        self._closed = True
        for dispatcher in self.list_dispatchers():
            dispatcher.retire("the gateway is shutting down")
        await self._tasks.close()
