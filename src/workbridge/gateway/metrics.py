"""Prometheus metrics: counters and histograms of operations, and gauges of the workers' queues.

prometheus-client is imported on first use, to keep it out of the gateway's start-up time.
"""

import asyncio
from collections.abc import Iterator, Sequence
from functools import cache, cached_property

lazy import prometheus_client
lazy from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
lazy from prometheus_client.exposition import choose_encoder

from workbridge import clock
from workbridge.gateway.dispatch.dispatcher_registry import DispatcherRegistry
from workbridge.gateway.dispatch.live_operations import LiveOperations
from workbridge.gateway.operations.views import (
    build_workspace_documents,
    get_machine_fields,
    list_unfinished,
)
from workbridge.gateway.store.database import Database, StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.claims import Pool
from workbridge.protocol.errors import ERRORS, Failure
from workbridge.protocol.lifecycle import STATES

BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 900, 3600, 14400)
_COMMAND_CODES = ("ok", "nonzero_exit", "signal", "timed_out")
_INFO_LABELS = ("version", "hostname", "system", "sandbox")


def _get_code_label(ending: str) -> str:
    """Map `ending` to a fixed set of values. Exit codes and signals would add too many series."""
    if ending == "ok" or ending in ERRORS:
        return ending
    if ending == "timed out":
        return "timed_out"
    return "nonzero_exit" if ending.startswith("exit ") else "signal"


class _Instruments:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = prometheus_client.CollectorRegistry()
        self.queue_wait_seconds = self._add_histogram(
            "workbridge_queue_wait_seconds", "From arrival to the start, or to the end"
        )
        self.run_seconds = self._add_histogram(
            "workbridge_run_seconds", "From the start to the end"
        )
        self.operations = prometheus_client.Counter(
            "workbridge_operations",
            "Operations ended",
            ["worker", "operation", "state", "code"],
            registry=self.registry,
        )
        self.rejections = prometheus_client.Counter(
            "workbridge_refusals",
            "Calls rejected before they were queued",
            ["worker", "code"],
            registry=self.registry,
        )
        self.errors = prometheus_client.Counter(
            "workbridge_errors",
            "Operations ended with an error code",
            ["worker", "code"],
            registry=self.registry,
        )
        self.initialize_counters = cache(self._initialize_counters)
        # `labels` validates and locks on every call, which costs more than the observation.
        self.get_run_series = cache(self.run_seconds.labels)
        self.get_end_series = cache(self._create_end_series)

    def _initialize_counters(self, worker_id: str) -> None:
        """Export zeros for `worker_id`: `increase` misses the increment that creates a series."""
        for code in _COMMAND_CODES:
            self.operations.labels(worker_id, "execute_command", "completed", code)
        for code in ERRORS:
            self.errors.labels(worker_id, code)
            self.rejections.labels(worker_id, code)

    def _create_end_series(
        self, worker_id: str, name: str, state: str, code: str
    ) -> tuple[prometheus_client.Histogram, prometheus_client.Counter]:
        return (
            self.queue_wait_seconds.labels(worker_id, name),
            self.operations.labels(worker_id, name, state, code),
        )

    def _add_histogram(self, name: str, description: str) -> prometheus_client.Histogram:
        labels = ["worker", "operation"]
        return prometheus_client.Histogram(
            name, description, labels, registry=self.registry, buckets=BUCKET_SECONDS
        )


class OperationMetrics:
    """Counts the operations that this process ends or rejects."""

    @cached_property
    def _instruments(self) -> _Instruments:
        return _Instruments()

    def record_ended(self, operations: list[OperationRecord]) -> None:
        for operation in operations:
            code = _get_code_label(operation.ending or "")
            queue_wait_seconds, count = self._instruments.get_end_series(
                operation.worker_id, operation.name, STATES[operation.status], code
            )
            queue_wait_seconds.observe(operation.queue_seconds)
            if operation.started_at:
                run_seconds = self._instruments.get_run_series(operation.worker_id, operation.name)
                run_seconds.observe(operation.run_seconds)
            count.inc()
            if code in ERRORS:
                self._instruments.errors.labels(operation.worker_id, code).inc()

    def record_rejection(self, operation: OperationRecord, failure: Failure) -> None:
        asyncio.get_running_loop().call_soon(self._count_rejection, operation.worker_id, failure)

    def _count_rejection(self, worker_id: str, failure: Failure) -> None:
        self._instruments.rejections.labels(worker_id, failure.code).inc()

    def initialize_counters(self, worker_id: str) -> None:
        self._instruments.initialize_counters(worker_id)

    def collect(self, worker_id: str | None) -> Iterator[Metric]:
        """Yield the series of the worker `worker_id`, or of all workers if it is None."""
        for metric in self._instruments.registry.collect():
            metric.samples = [
                sample for sample in metric.samples if worker_id in (None, sample.labels["worker"])
            ]
            yield metric


class MetricsCollector:
    """The Prometheus collector for one request to `/metrics`.

    It reports the gauges of `queues`, and the counters and histograms of the worker `worker_id`.
    If that is None, it reports those of all workers, and the process metrics too. `queues` is None
    if `database` is unreachable.
    """

    def __init__(
        self,
        operation_metrics: OperationMetrics,
        dispatchers: DispatcherRegistry,
        database: Database,
        queues: Sequence[LiveOperations] | None,
        worker_id: str | None,
    ) -> None:
        self._operation_metrics = operation_metrics
        self._dispatchers = dispatchers
        self._database = database
        self._is_store_up = queues is not None
        self._queues = queues or ()
        self._worker_id = worker_id

    def render(self, accept_header: str) -> tuple[bytes, str]:
        """Return the response body and its content type."""
        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        if self._worker_id is None:
            prometheus_client.ProcessCollector(registry=registry)
        encode, content_type = choose_encoder(accept_header)
        return encode(registry), content_type

    def collect(self) -> Iterator[Metric]:
        for live_operations in self._queues:
            self._operation_metrics.initialize_counters(live_operations.worker.id)
        yield from self._operation_metrics.collect(self._worker_id)
        yield from self._collect_gauges()
        yield from self._collect_store_metrics()

    def _collect_store_metrics(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "workbridge_store_up", "1 if the database responded", self._is_store_up
        )
        yield CounterMetricFamily(
            "workbridge_store_errors", "Database calls that failed", StoreError.created_count
        )
        if (free_bytes := self._database.get_free_bytes()) is not None:
            yield GaugeMetricFamily(
                "workbridge_store_free_bytes", "Free space on the database's disk", free_bytes
            )

    def _collect_gauges(self) -> Iterator[Metric]:
        def create_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"workbridge_{name}", description, labels=["worker", *labels])

        connected = create_gauge("worker_connected", "1 while the worker's link is up")
        online = create_gauge("worker_online", "1 while calls for the worker are accepted")
        slots = create_gauge("slots", "How many commands may run at once", "pool")
        used_slots = create_gauge("slots_in_use", "How many slots are taken", "pool")
        queued = create_gauge("queued_operations", "Operations waiting to start", "workspace")
        running = create_gauge("running_operations", "Operations running", "workspace")
        info = create_gauge(
            "worker_info", "1, with what the worker reports about itself", *_INFO_LABELS
        )
        last_contact = create_gauge(
            "worker_last_contact_timestamp_seconds", "When the worker was last connected"
        )
        low_disk_space = create_gauge(
            "worker_low_disk_space", "1 while the disk of its state directory is nearly full"
        )
        oldest_queued = create_gauge(
            "oldest_queued_seconds", "The age of the oldest queued operation", "workspace"
        )
        now = clock.get_time()
        for live_operations in self._queues:
            worker, scheduler = live_operations.worker, live_operations.scheduler
            connected.add_metric([worker.id], worker.away_since is None)
            online.add_metric([worker.id], self._dispatchers.is_online(worker))
            if offer := worker.offer:
                labels = get_machine_fields(offer) | {"sandbox": offer.sandbox}
                info.add_metric([worker.id, *(labels.get(name, "") for name in _INFO_LABELS)], 1)
                last_contact.add_metric(
                    [worker.id], clock.convert_to_wall_time(worker.away_since or now)
                )
                low_disk_space.add_metric([worker.id], offer.low_disk_space)
            oldest_arrival_times = {
                operation.workspace_id: operation.created_at
                for operation in reversed(list_unfinished(live_operations))
                if STATES[operation.status] == "queued"
            }
            for pool in (Pool.COMMAND, Pool.DETACHED):
                slots.add_metric([worker.id, pool.value], scheduler.capacity[pool])
                used_slots.add_metric([worker.id, pool.value], scheduler.count_used_slots(pool))
            for workspace in build_workspace_documents(self._dispatchers, live_operations):
                queued.add_metric([worker.id, workspace.id], workspace.queued)
                running.add_metric([worker.id, workspace.id], workspace.running)
                age = max(0.0, now - oldest_arrival_times.get(workspace.id, now))
                oldest_queued.add_metric([worker.id, workspace.id], age)
        yield from (connected, online, info, last_contact, low_disk_space)
        yield from (slots, used_slots, queued, running, oldest_queued)
