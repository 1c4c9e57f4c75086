"""Wakes the tasks that wait for an operation or a worker to change, on every gateway replica.

A notification carries no state, so a woken task reads the state again. Other replicas receive it as
a database notice, which their `DispatcherRegistry` passes to `wake`.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Self

from workbridge.gateway.store.database import Database
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.protocol.errors import Failure

# A topic is an operation's id, this prefix and a worker's id, or this prefix alone for all workers.
_WORKER_TOPIC = "/"


class Watch:
    """A subscription to one topic. Enter it before reading the state, so no change is missed."""

    def __init__(self, watches: dict[str, set[Watch]], topic: str) -> None:
        self._watches = watches
        self._topic = topic
        self._changed = False
        self._next_wait_limit = math.inf
        self._waiter: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self._watches.setdefault(self._topic, set()).add(self)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._watches[self._topic].discard(self)
        if not self._watches[self._topic]:
            del self._watches[self._topic]

    def wake(self) -> None:
        self._changed = True
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def limit_next_wait(self, timeout: float) -> None:
        """End the next `wait` within `timeout` seconds, for a change that is not published."""
        self._next_wait_limit = timeout

    async def wait(self, timeout: float) -> None:
        """Return on the first change since the previous call, or after `timeout` seconds."""
        timeout, self._next_wait_limit = min(timeout, self._next_wait_limit), math.inf
        if not self._changed:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            timer = loop.call_later(timeout, self.wake)
            try:
                await self._waiter
            finally:
                timer.cancel()
        self._changed = False


class ChangeNotifier:
    """The `wake` methods reach this gateway only. The `publish` methods reach all replicas."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._watches: dict[str, set[Watch]] = {}
        self.on_end: list[Callable[[OperationRecord], None]] = []
        """Called with an operation when it ends, on the gateway that ends it."""
        self.on_rejection: list[Callable[[OperationRecord, Failure], None]] = []
        """Called with the unsaved record and the error of a call that admission rejects."""

    def watch_operation(self, operation_id: str) -> Watch:
        """Subscribe to an operation's state, its output and its rounds of tool calls."""
        return Watch(self._watches, operation_id)

    def watch_worker(self, worker_id: str) -> Watch:
        """Subscribe to a worker's link, its offer and all its recorded operations."""
        return Watch(self._watches, _WORKER_TOPIC + worker_id)

    def watch_all_workers(self) -> Watch:
        """Subscribe to the changes of every worker."""
        return Watch(self._watches, _WORKER_TOPIC)

    def publish(self, worker_id: str, operation_id: str = "", may_delay: bool = False) -> None:
        self.wake(worker_id, operation_id)
        self._database.publish_notice(f"{worker_id} {operation_id}", may_delay)

    def publish_change(self, operation: OperationRecord) -> None:
        """Notify the watchers of `operation`. One with no row is known to this gateway only."""
        if operation.recorded:
            self.publish(operation.worker_id, operation.id, may_delay=operation.is_local)
        else:
            self._wake_topics(operation.id)

    def publish_end(self, operation: OperationRecord) -> None:
        self.publish_change(operation)
        for observer in self.on_end:
            observer(operation)

    def wake(self, worker_id: str, operation_id: str) -> None:
        self._wake_topics(operation_id, _WORKER_TOPIC + worker_id, _WORKER_TOPIC)

    def wake_all(self) -> None:
        self._wake_topics(*self._watches)

    def _wake_topics(self, *topics: str) -> None:
        for topic in topics:
            for watch in self._watches.get(topic, ()):
                watch.wake()
