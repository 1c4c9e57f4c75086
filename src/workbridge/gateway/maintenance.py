"""Periodic background work: detecting dead gateway replicas, and deleting expired data."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from workbridge import clock, logs
from workbridge.gateway.dispatch.dispatcher_registry import DispatcherRegistry, get_boot_suffix
from workbridge.gateway.dispatch.transitions import build_reboot_update
from workbridge.gateway.operations.audit import AuditLog
from workbridge.gateway.operations.service import OperationService
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store import Store
from workbridge.gateway.store.database import (
    OUTPUT_RESERVE_FRACTION,
    RECLAIM_RESERVE_FRACTION,
    StoreError,
)
from workbridge.protocol.fields import MIB

BATCH_SIZE = 200
MAX_SWEEP_INTERVAL_SECONDS = 60.0
SHORT_INTERVAL_SECONDS = 1.0
# How long a finished operation's caller has to read its result, even on a full disk.
RECLAIM_DELAY_SECONDS = 3.0

type MaintenanceTask = Callable[[], Awaitable[None]]


class Heartbeat(NamedTuple):
    seen_at: float
    """The timestamp that a replica stored, on its own clock."""
    observed_at: float
    """When this gateway first read that timestamp, on its monotonic clock."""


class Maintenance:
    def __init__(
        self,
        settings: GatewaySettings,
        store: Store,
        dispatchers: DispatcherRegistry,
        operations: OperationService,
        audit_log: AuditLog,
        extra_sweeps: Iterable[MaintenanceTask],
    ) -> None:
        self.advertised_url: str | None = None
        """Where other replicas reach this gateway. Stored with each heartbeat."""
        self._limits = settings.limits
        self._store = store
        self._dispatchers = dispatchers
        self._operations = operations
        self._audit_log = audit_log
        self._sweeps = [self._delete_expired_operations, self._trim_output, *extra_sweeps]
        self._replica_timeout = settings.replica_timeout_ms / 1000
        self._last_poll_at = -math.inf
        self._heartbeats: dict[str, Heartbeat] = {}

    async def check_replicas(self) -> None:
        """Store this gateway's heartbeat, cancel dead gateways' calls and adopt their workers."""
        # SQLite has no replicas, so only the first run can find a dead gateway.
        if self._store.database.is_shared or not self._heartbeats:
            await self._store.workers.record_heartbeat(
                self._dispatchers.gateway_id, self.advertised_url
            )
            await self._remove_dead_gateways()
            for operation_id in await self._store.operations.list_orphan_ids():
                await self._fail_orphan_after_reboot(operation_id)
                await self._operations.cancel(operation_id)
        await self._dispatchers.reconcile_ownership()

    async def _fail_orphan_after_reboot(self, operation_id: str) -> None:
        """Give a queued orphan an unknown outcome if its dispatch may have been lost.

        SQLite syncs the dispatch of durable operations only, so after a reboot the status `queued`
        does not prove that any other operation never ran.
        """
        if self._store.database.is_shared:
            return
        orphan = await self._store.operations.get(operation_id)
        if not orphan or orphan.durable or orphan.status != "queued":
            return
        if not str(orphan.bound_gateway_id).endswith(get_boot_suffix()):
            await self._store.operations.update(orphan, build_reboot_update(clock.get_time()))

    async def _remove_dead_gateways(self) -> None:
        """Remove the gateways whose heartbeat has not changed within the replica timeout.

        The timeout runs on this gateway's clock, so the replicas' clocks need not agree.
        """
        workers, now = self._store.workers, time.monotonic()
        # After a store outage every timeout restarts, because no replica could write meanwhile.
        polled_recently = now - self._last_poll_at < self._replica_timeout
        heartbeats = {}
        for gateway_id, seen_at in (await workers.get_heartbeats()).items():
            heartbeat = self._heartbeats.get(gateway_id)
            if not (polled_recently and heartbeat and heartbeat.seen_at == seen_at):
                heartbeat = Heartbeat(seen_at, time.monotonic())
            timed_out = now - heartbeat.observed_at > self._replica_timeout
            is_other = gateway_id != self._dispatchers.gateway_id
            if is_other and (timed_out or not self._store.database.is_shared):
                await workers.remove_gateway(gateway_id)
            else:
                heartbeats[gateway_id] = heartbeat
        if self._heartbeats.keys() - heartbeats.keys():
            # A gateway may have died between a commit and its notification.
            self._dispatchers.reload_all()
        self._heartbeats, self._last_poll_at = heartbeats, now

    async def run_replica_checks(self) -> None:
        """Repeat `check_replicas` until cancelled."""
        while True:
            await asyncio.sleep(min(1.0, self._replica_timeout / 5))
            await _run_and_log_errors(self.check_replicas)

    async def run_sweeps(self) -> None:
        """Delete expired data until cancelled: periodically, and sooner after much new output."""
        limits, output = self._limits, self._store.output
        threshold_step = self._get_output_limit() // 16
        interval = min(MAX_SWEEP_INTERVAL_SECONDS, limits.retention_ms / 2000)
        while True:
            next_sweep_at = time.monotonic() + interval
            byte_threshold = output.bytes_written + threshold_step
            for sweep in self._sweeps:
                await _run_and_log_errors(sweep)
            await asyncio.sleep(0.1)
            while time.monotonic() < next_sweep_at and output.bytes_written <= byte_threshold:
                await asyncio.sleep(0.5)
                if self._is_reserve_low():
                    await _run_and_log_errors(self._trim_output)
                    await _run_and_log_errors(self._reclaim_operations)

    async def _delete_expired_operations(self) -> None:
        operations, output = self._store.operations, self._store.output
        cutoff = clock.get_time() - self._limits.retention_ms / 1000
        while expired_ids := await operations.list_ids_finished_before(cutoff, BATCH_SIZE):
            for operation_id in expired_ids:
                await output.delete_output(operation_id)
                await operations.delete(operation_id)
                await asyncio.sleep(0)  # SQLite calls never yield to the event loop.
        await output.delete_orphaned_output(cutoff)

    def _get_output_limit(self) -> int:
        """Return `max_total_output_bytes`, or a quarter of the database's disk if that is less."""
        limit, disk_bytes = (
            self._limits.max_total_output_bytes,
            self._store.database.get_disk_bytes(),
        )
        return min(limit, disk_bytes // 4) if disk_bytes else limit

    def _is_reserve_low(self) -> bool:
        return self._store.database.is_disk_full(0, OUTPUT_RESERVE_FRACTION)

    async def _reclaim_operations(self) -> None:
        """Delete finished operations until a call without a key has space again."""
        store, now = self._store, clock.get_time()
        if not store.database.is_disk_full(0, RECLAIM_RESERVE_FRACTION):
            return
        cutoffs = now - RECLAIM_DELAY_SECONDS, now - self._limits.retention_ms / 1000
        while operations := await store.operations.list_reclaimable(*cutoffs, BATCH_SIZE):
            for operation in operations:
                await store.output.delete_output(operation.id)
                await store.operations.delete(operation.id)
                if operation.audit_details is not None:
                    self._audit_log.buffer_operation(operation)
                await asyncio.sleep(0)
                if not store.database.is_disk_full(0, RECLAIM_RESERVE_FRACTION):
                    return

    async def _trim_output(self) -> None:
        """Delete the oldest finished output and results until their total is within the limit."""
        output = self._store.output
        excess_bytes = await output.get_total_retained_size() - self._get_output_limit()
        if self._is_reserve_low():  # The calls that can free the disk need the space more.
            excess_bytes = max(excess_bytes, MIB)
        while excess_bytes > 0 and (oldest := await output.list_oldest_outputs(BATCH_SIZE)):
            for operation_id, size in oldest:
                await output.evict_output(operation_id)
                await asyncio.sleep(0)
                excess_bytes -= size
                if excess_bytes <= 0:
                    return


async def run_periodically(task: MaintenanceTask) -> None:
    """Repeat `task` every `SHORT_INTERVAL_SECONDS` until cancelled. It is retried in an outage."""

    async def run_once() -> None:
        with suppress(StoreError):  # The replica check reports the outage.
            await task()

    while True:
        await asyncio.sleep(SHORT_INTERVAL_SECONDS)
        await _run_and_log_errors(run_once)


async def _run_and_log_errors(task: MaintenanceTask) -> None:
    """Run `task` without raising, so that one failure does not stop all later maintenance."""
    try:
        await task()
    except StoreError as error:
        logs.log_event("store_failed", logging.WARNING, cause=error)
    except Exception:
        logs.logger.exception("maintenance task failed")
