"""What a request can do with an operation: submit it, read it, wait for it and cancel it."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from workbridge import clock
from workbridge.gateway.auth.accounts import cancel_unauthorized_operations
from workbridge.gateway.auth.caller import Caller
from workbridge.gateway.dispatch.dispatcher_registry import DispatcherRegistry
from workbridge.gateway.dispatch.notifier import ChangeNotifier, Watch
from workbridge.gateway.dispatch.transitions import build_cancel_update, build_requeue_update
from workbridge.gateway.dispatch.waiting import retry_store_call, schedule_recheck, wait_until
from workbridge.gateway.operations.admission import Admission, AdmissionRequest
from workbridge.gateway.operations.audit import build_operation_row
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store import Store
from workbridge.gateway.store.database import StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.claims import Pool
from workbridge.protocol.errors import Failure
from workbridge.tasks import BackgroundTasks


def build_unknown_operation_error() -> Failure:
    return Failure("UNKNOWN_RESOURCE", "You have no such operation; it may have expired.")


class OperationService:
    def __init__(
        self,
        settings: GatewaySettings,
        store: Store,
        notifier: ChangeNotifier,
        dispatchers: DispatcherRegistry,
        admission: Admission,
    ) -> None:
        self.draining = False
        """The gateway is shutting down, so long polls must return."""
        self._settings = settings
        self._store = store
        self._notifier = notifier
        self._dispatchers = dispatchers
        self._admission = admission
        self._tasks = BackgroundTasks()
        # A notification follows its commit, and is lost if the replica stops between the two.
        replica_timeout = settings.replica_timeout_ms / 1000
        self._poll_interval = replica_timeout if store.database.is_shared else math.inf

    async def submit(self, request: AdmissionRequest) -> OperationRecord:
        """Admit `request`. If this is cancelled or fails, so is an operation without a key."""
        if not self._store.database.is_shared:
            # SQLite calls never yield to the event loop, so they cannot be cancelled.
            return await self._admission.submit(request)
        submission = asyncio.create_task(self._admission.submit(request))
        try:
            return await asyncio.shield(submission)
        except BaseException:
            self._tasks.spawn(self._clean_up_submission(request, submission))
            raise

    async def _clean_up_submission(
        self, request: AdmissionRequest, submission: asyncio.Task[OperationRecord]
    ) -> None:
        """Cancel an operation that its caller cannot find again, or make sure that it is queued."""
        await asyncio.gather(submission, return_exceptions=True)
        if not request.operation_id:
            return
        if request.key is None:
            await retry_store_call(lambda: self.cancel(request.operation_id))
        else:
            await self._notify_dispatcher_after(submission, request.operation_id)

    @contextmanager
    def bind_to_request(self, operation: OperationRecord) -> Iterator[None]:
        """Cancel `operation` if the block raises while the operation is bound to this request."""
        try:
            yield
        except BaseException:
            if operation.bound_gateway_id == self._dispatchers.gateway_id and not operation.ended:
                self.cancel_soon(operation)
            raise
        finally:
            if operation.recorded and operation.pool == Pool.READ and not operation.durable:
                # This read was stored only in order to reach the gateway that owns its worker.
                self._tasks.spawn(retry_store_call(lambda: self._delete_when_ended(operation)))

    async def _delete_when_ended(self, operation: OperationRecord) -> None:
        audit_details = operation.audit_details
        operation = await self.wait(operation, self._settings.request_budget_seconds)
        if operation.ended:
            audit_row = build_operation_row(replace(operation, audit_details=audit_details))
            await self._store.audit.append_rows([audit_row])
            await self._store.operations.delete(operation.id)

    async def unbind_from_request(self, operation: OperationRecord) -> None:
        """Let `operation` outlive its request and a power failure. Call before revealing its id."""
        if operation.bound_gateway_id:
            await self._store.operations.clear_bound_gateway(operation.id)
        await self._store.database.sync()
        operation.bound_gateway_id, operation.is_local = None, False

    def cancel_soon(self, operation: OperationRecord) -> None:
        """Cancel `operation` in the background, retrying while the store is down."""
        if operation.recorded:
            self._tasks.spawn(retry_store_call(lambda: self.cancel(operation.id)))
        elif dispatcher := self._dispatchers.get_dispatcher(operation.worker_id):
            dispatcher.cancel_unrecorded(operation)

    def cancel_when_found(
        self, find_operation: Callable[[], Awaitable[OperationRecord]], timeout: float
    ) -> None:
        """Cancel what `find_operation` returns, if the store recovers within `timeout` seconds."""

        async def find_and_cancel() -> None:
            with suppress(Failure, TimeoutError):
                self.cancel_soon(await retry_store_call(find_operation, timeout))

        self._tasks.spawn(find_and_cancel())

    async def cancel(self, operation_id: str) -> None:
        """Set `cancel_requested` and notify the dispatcher, even if this task is cancelled."""
        cancellation = asyncio.create_task(self._store_cancellation(operation_id))
        try:
            await asyncio.shield(cancellation)
        except BaseException:
            self._tasks.spawn(self._notify_dispatcher_after(cancellation, operation_id))
            raise

    async def enforce_revocations(self) -> None:
        """End the unstarted operations of principals without a token, and all of removed users."""
        for operation_id in await cancel_unauthorized_operations(self._store):
            await self.cancel(operation_id)

    async def _store_cancellation(self, operation_id: str) -> None:
        operation = await self._store.operations.request_cancel(operation_id)
        if operation is None:
            return
        update = build_cancel_update(clock.get_time())
        if operation.status == "queued" and await self._store.operations.update(operation, update):
            operation.apply_update(update)
            self._notifier.publish_end(operation)
        self._dispatchers.notify_dispatcher(operation)
        await self._store.database.sync()

    async def _notify_dispatcher_after(self, write: asyncio.Task[Any], operation_id: str) -> None:
        """Make the dispatcher reload the row after `write`, which may commit and then fail."""
        await asyncio.gather(write, return_exceptions=True)
        if operation := await retry_store_call(lambda: self._store.operations.get(operation_id)):
            self._dispatchers.notify_dispatcher(operation)

    async def get_for_caller(self, caller: Caller, operation_id: str) -> OperationRecord:
        """Return the operation. Raise `UNKNOWN_RESOURCE` unless `caller` may see it."""
        operation = await self._store.operations.get(operation_id)
        if operation is None or not caller.has_access_to(operation):
            raise build_unknown_operation_error()
        return operation

    async def refresh(self, operation: OperationRecord) -> OperationRecord:
        """Return the current record of `operation`, which may be another object."""
        if operation.ended:
            return operation
        dispatcher = self._dispatchers.get_dispatcher(operation.worker_id)
        if dispatcher and (live_operation := dispatcher.live_operations.by_id.get(operation.id)):
            return live_operation
        if not operation.recorded:
            # Only a retired dispatcher knew this read. Repeating a read is harmless.
            operation.apply_update(build_requeue_update(operation, clock.get_time()))
            try:
                await self._admission.enqueue(operation)
            except StoreError:
                operation.recorded = False
                raise
            return operation
        if row := await self._store.operations.get(operation.id):
            return row
        raise build_unknown_operation_error()

    async def _try_refresh(self, operation: OperationRecord, watch: Watch) -> OperationRecord:
        """Like `refresh`, but if the store is down, return the last known record."""
        try:
            operation = await self.refresh(operation)
            if operation.error and operation.durable:
                # A power failure must not requeue an operation that was reported as failed.
                await self._store.database.sync()
        except StoreError as error:
            schedule_recheck(watch, error)
        return operation

    async def wait(
        self,
        operation: OperationRecord,
        timeout: float,
        until: Callable[[OperationRecord], bool] = lambda operation: False,
    ) -> OperationRecord:
        """Return the current record once it has ended, `until` holds, or `timeout` seconds pass.

        A store outage does not end the wait.
        """
        watch = self._notifier.watch_operation(operation.id)

        async def is_done() -> bool:
            nonlocal operation
            operation = await self._try_refresh(operation, watch)
            return operation.ended or until(operation)

        await wait_until(watch, is_done, timeout, self._poll_interval)
        return operation

    async def wait_for_output(
        self, operation: OperationRecord, cursor: int, timeout: float
    ) -> OperationRecord:
        """Like `wait`, but also return when there is output past `cursor`, or on a drain."""
        watch = self._notifier.watch_operation(operation.id)

        async def is_done() -> bool:
            nonlocal operation
            operation = await self._try_refresh(operation, watch)
            return operation.ended or self.draining or await self.get_output_end(operation) > cursor

        await wait_until(watch, is_done, timeout, self._poll_interval)
        return operation

    async def get_output_end(self, operation: OperationRecord) -> int:
        """Return how many bytes of output `operation` is known to have produced."""
        if operation.ended and operation.status != "lost":
            return operation.output_end
        return await self._store.output.get_end_position(operation.id)

    def drain(self) -> None:
        self.draining = True
        self._notifier.wake_all()

    async def close(self) -> None:
        """Give background cancellations a second to finish, then stop them."""
        await self._tasks.wait(1)
        await self._tasks.close()
