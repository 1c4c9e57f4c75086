"""One worker's unfinished operations, in the memory of the gateway that owns the worker.

`LiveOperations` keeps three things consistent: the store, the scheduler, and the records that
waiting requests read. The store always changes first, so a crash loses nothing that was visible.
"""

import math
from typing import NamedTuple

from msgspec.structs import asdict

from workbridge import clock
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.scheduler import Scheduler
from workbridge.gateway.dispatch.transitions import (
    Effect,
    Transition,
    build_cancel_update,
    build_failure_update,
)
from workbridge.gateway.store import Store
from workbridge.gateway.store.database import (
    DISK_FULL,
    OUTPUT_RESERVE_FRACTION,
    RECLAIM_RESERVE_FRACTION,
    StoreError,
)
from workbridge.gateway.store.large_results import LARGE_RESULT_BYTES, remove_result_output
from workbridge.gateway.store.operation_record import OperationRecord, OperationUpdate
from workbridge.gateway.store.workers import WorkerRecord
from workbridge.protocol.claims import Pool
from workbridge.protocol.errors import Failure
from workbridge.protocol.link.offer import Offer
from workbridge.protocol.output import OutputChunk

# A call that is repeated this soon after its queue timeout keeps its first arrival time.
REPEAT_WINDOW_SECONDS = 10.0
DISK_FULL_CAUSE = "the disk was full"


class OwnershipLostError(Exception):
    """The store contradicts this gateway's state, so another gateway owns the worker."""


class _TimedOutCall(NamedTuple):
    timed_out_at: float
    arrival_time: float


def get_pool_capacities(offer: Offer | None) -> dict[Pool, int]:
    return {
        Pool.READ: 32,
        Pool.WRITE: 16,
        Pool.COMMAND: offer.slots if offer else 0,
        Pool.DETACHED: offer.detached_slots if offer else 0,
        Pool.WATCH: 64,
    }


class LiveOperations:
    def __init__(self, worker: WorkerRecord, store: Store, notifier: ChangeNotifier) -> None:
        self.worker = worker
        self.scheduler = Scheduler(get_pool_capacities(worker.offer))
        self.by_id: dict[str, OperationRecord] = {}
        self._store = store
        self._notifier = notifier
        self._arrival_times: dict[str, float] = {}
        self._timed_out_calls: dict[tuple[str, str], _TimedOutCall] = {}
        """Keyed by principal and fingerprint, oldest first."""
        self._snapshot_waiters: dict[str, tuple[str, str]] = {}
        """The workspace and instance of each operation that is suspended for a snapshot, by id."""

    def add(self, operation: OperationRecord, is_granted: bool = False) -> None:
        """Track `operation`. If `is_granted` or not queued, it holds its lock and a slot."""
        arrival_time = self._pop_arrival_time(operation)
        operation.suspended, operation.decline = False, None
        self.by_id[operation.id] = operation
        if self._snapshot_waiters:
            self._update_snapshot_wait(operation)
        self._arrival_times[operation.id] = arrival_time
        running = is_granted or operation.status != "queued"
        self.scheduler.add(
            operation.id, operation.principal, operation.claim, arrival_time, running
        )

    def remove(self, operation: OperationRecord) -> None:
        """Stop tracking `operation`, and release its lock and its slot."""
        del self.by_id[operation.id]
        arrival_time = self._arrival_times.pop(operation.id)
        self.scheduler.remove(operation.id)
        if self._snapshot_waiters.pop(operation.id, None):
            self._update_snapshot_waits()
        if operation.ending == "WORKSPACE_QUEUE_TIMEOUT":
            call_key = (operation.principal, operation.fingerprint)
            self._timed_out_calls.pop(call_key, None)
            self._timed_out_calls[call_key] = _TimedOutCall(clock.get_time(), arrival_time)

    def _update_snapshot_waits(self) -> None:
        for operation in self.by_id.values():
            self._update_snapshot_wait(operation)

    def _update_snapshot_wait(self, operation: OperationRecord) -> None:
        """Set `snapshot_wait_end`, by whether the holder of its lock waits for a snapshot."""
        checkout = (operation.workspace_id, operation.instance)
        if operation.claim.takes_lock and checkout in self._snapshot_waiters.values():
            operation.snapshot_wait_end = math.inf
        elif operation.snapshot_wait_end == math.inf:
            operation.snapshot_wait_end = clock.get_time()

    def _pop_arrival_time(self, operation: OperationRecord) -> float:
        """Return the arrival time of a timed-out call that `operation` repeats, or its own."""
        calls = self._timed_out_calls
        while calls:
            oldest_key = next(iter(calls))
            if calls[oldest_key].timed_out_at + REPEAT_WINDOW_SECONDS > operation.created_at:
                break
            del calls[oldest_key]
        previous_call = calls.pop((operation.principal, operation.fingerprint), None)
        return previous_call.arrival_time if previous_call else operation.created_at

    async def apply(self, operation: OperationRecord, transition: Transition) -> bool:
        """Store the update of `transition`, perform its scheduler effects and notify waiters.

        Return False, with no effect performed, if a cancellation was stored first. `operation`
        then reflects that cancellation.
        """
        update, effects = transition.update, transition.effects
        if update:
            if operation.recorded and not await self._store_update(operation, update):
                return False
            operation.apply_update(update)
        if Effect.RELEASE in effects:
            self.remove(operation)
            if update:
                self._notifier.publish_end(operation)
        elif Effect.REQUEUE in effects:
            operation.suspended, operation.decline = False, transition.decline
            self.scheduler.requeue(operation.id, paused=transition.decline is not None)
            if self._snapshot_waiters.pop(operation.id, None):
                self._update_snapshot_waits()
        elif Effect.SUSPEND in effects:
            operation.suspended = True
            self.scheduler.suspend(operation.id)
            if Effect.AWAIT_SNAPSHOT in effects:
                self._snapshot_waiters[operation.id] = operation.workspace_id, operation.instance
                self._update_snapshot_waits()
            self._notifier.publish_change(operation)
        elif update and operation.status == "running":
            self._notifier.publish_change(operation)
        return True

    async def _store_update(self, operation: OperationRecord, update: OperationUpdate) -> bool:
        if operation.output_end and "finished_at" in update:
            output, total = self._store.output, operation.output_end
            is_whole = operation.appended_bytes == total <= output.retention.head
            update["output_end"] = total
            update["output_kept"] = (
                total if is_whole else await output.get_retained_size(operation.id, total)
            )
        if len(update.get("result") or b"") > LARGE_RESULT_BYTES:
            update = self._fit_large_result(operation, update)
        elif "result" in update and self._should_omit_output(operation):
            update = update | {"result": remove_result_output(update["result"], DISK_FULL_CAUSE)}
        try:
            returned = await self._store.operations.update(operation, update, self.worker.epoch)
        except BaseException:
            self._notifier.publish_change(operation)  # The update may have been committed.
            raise
        if returned is None:
            await self._resolve_conflict(operation)
            return False
        (operation.work,) = returned
        return True

    def _fit_large_result(
        self, operation: OperationRecord, update: OperationUpdate
    ) -> OperationUpdate:
        """Return `update` as it is stored. On a full disk, a read's `update` becomes a failure."""
        result = update["result"]
        try:
            self._store.database.check_free_space(len(result), OUTPUT_RESERVE_FRACTION)
        except StoreError as error:
            if operation.pool == Pool.READ:
                del update["result"]
                failure = Failure("STORE_UNAVAILABLE", f"{error.reason}. The result is not stored.")
                update.update(build_failure_update(failure, clock.get_time()))
                return update
            if not self._may_share_disk():
                raise
            if operation.name == "execute_command":  # An open request still gets all of it.
                return update | {"result": remove_result_output(result, DISK_FULL_CAUSE)}
        self._store.output.bytes_written += len(result)
        return update | {"output_kept": update.get("output_kept", 0) + len(result)}

    def _should_omit_output(self, operation: OperationRecord) -> bool:
        """Whether even a small result would take the space of reclaimable operations."""
        return (
            self._store.database.is_disk_full(0, RECLAIM_RESERVE_FRACTION)
            and operation.name == "execute_command"
            and not operation.is_reclaimable
        )

    def _may_share_disk(self) -> bool:
        """If so, waiting for space would block the worker's command that frees it."""
        return bool(self.worker.offer and self.worker.offer.low_disk_space)

    async def _resolve_conflict(self, operation: OperationRecord) -> None:
        """Reload a row that someone else changed. Only cancelling a queued operation may do so."""
        row = await self._store.operations.get(operation.id)
        if operation.status != "queued":
            raise OwnershipLostError
        if row is None:  # It was cancelled and then deleted.
            operation.apply_update(build_cancel_update(clock.get_time()))
            self.remove(operation)
        elif row.ended:
            self.adopt_final_row(operation, row)
        elif row.status == "queued" and row.cancel_requested and not operation.cancel_requested:
            operation.cancel_requested = True
        else:
            raise OwnershipLostError

    def adopt_final_row(self, operation: OperationRecord, row: OperationRecord) -> None:
        """Copy `row`, which was ended outside the dispatcher, to `operation`, and release it."""
        for field_name, value in asdict(row).items():
            setattr(operation, field_name, value)
        self.remove(operation)
        self._notifier.wake(operation.worker_id, operation.id)

    async def append_output(self, operation: OperationRecord, chunks: list[OutputChunk]) -> None:
        """Store the part of `chunks` past `operation.output_end`. A worker may resend output."""
        if not operation.recorded:
            return
        end, new_chunks = operation.output_end, []
        for chunk in chunks:
            if chunk.end > end:
                new_chunks.append(chunk.slice_from(end))
                end = chunk.end
        if new_chunks:
            try:
                self._store.database.check_free_space(
                    len(new_chunks[0].data), OUTPUT_RESERVE_FRACTION
                )
                await self._store.output.append_chunks(operation.id, new_chunks)
                operation.appended_bytes += sum(len(chunk.data) for chunk in new_chunks)
            except StoreError as error:
                # Readers are told how many bytes are missing.
                if error.reason != DISK_FULL or not self._may_share_disk():
                    raise
            operation.output_end = end
            self._notifier.publish_change(operation)
