"""Moves one worker's operations from the queue to their final state.

Every event (a frame, a timer, a cancellation) is a step in one inbox. Steps run one at a time, so
they cannot race. An eager task drains the inbox: SQLite never yields to the event loop, so there a
step is complete when `_enqueue` returns, with no extra loop iteration.

A dispatcher has at most one link and never repairs its state. When the worker reconnects, the store
fails or another gateway takes over, it is retired, and its successor starts from `recovery`.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from workbridge import clock, logs
from workbridge.gateway.dispatch.deadlines import RECONNECT_SECONDS, WorkerState
from workbridge.gateway.dispatch.live_operations import (
    LiveOperations,
    OwnershipLostError,
    get_pool_capacities,
)
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.operation_log import log_waiting
from workbridge.gateway.dispatch.outbox import Outbox
from workbridge.gateway.dispatch.recovery import Recovery
from workbridge.gateway.dispatch.rpc_server import RpcHandler, RpcServer
from workbridge.gateway.dispatch.stream_router import StreamRouter
from workbridge.gateway.dispatch.transitions import (
    Effect,
    GatewayEvent,
    OperationEvent,
    get_transition,
)
from workbridge.gateway.settings import GatewaySettings
from workbridge.gateway.store import Store
from workbridge.gateway.store.database import StoreError
from workbridge.gateway.store.operation_record import OperationRecord
from workbridge.gateway.store.workers import WorkerRecord
from workbridge.link.connection import Link
from workbridge.protocol.link import frames
from workbridge.protocol.link.offer import Offer
from workbridge.tasks import BackgroundTasks

# With more steps than this in the inbox, the link stops reading until they have run.
MAX_BACKLOG = 256
BACKOFF_SECONDS_PER_ATTEMPT = 0.05
MAX_BACKOFF_SECONDS = 1.0
TAKEOVER_REASON = "another gateway took over"

type Step = Callable[[], Awaitable[None]]


class Dispatcher:
    def __init__(
        self,
        worker: WorkerRecord,
        settings: GatewaySettings,
        store: Store,
        notifier: ChangeNotifier,
        rpc_handler: RpcHandler,
    ) -> None:
        self.worker = worker
        self.live_operations = LiveOperations(worker, store, notifier)
        self.retired = False
        self.streams = StreamRouter()
        self._settings = settings
        self._store = store
        self._notifier = notifier
        self._by_id = self.live_operations.by_id
        self._scheduler = self.live_operations.scheduler
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[Step] = deque()
        """The first step is the one that is running."""
        self._inbox_task: asyncio.Task[None] | None = None
        self._unreviewed: deque[OperationRecord] = deque()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._grace_deadline = clock.get_time() + min(
            RECONNECT_SECONDS, settings.offline_after_ms / 1000
        )
        self._tasks = BackgroundTasks()
        self._outbox = Outbox(store.database, self._tasks, self._retire_after_error)
        self._rpc_server = RpcServer(rpc_handler, self._outbox.send, self._tasks)
        self._recovery = Recovery(
            self.live_operations, store, notifier, self._add_operation, self._handle_event
        )
        self.reload_all()

    @property
    def connected(self) -> bool:
        return self.worker.away_since is None

    def admit(self, operation: OperationRecord) -> None:
        """Queue a new operation. It counts toward the queue limits as soon as this returns."""
        if (
            not self._inbox  # so that no other step sees the grant before its event
            and self.connected
            and operation.id not in self._by_id
            and self._scheduler.is_uncontended(operation.principal, operation.claim)
        ):
            self.live_operations.add(operation, is_granted=True)
            self._enqueue(partial(self._handle_event, operation, GatewayEvent.SLOT_GRANTED))
        else:
            self._add_operation(operation)
            self._enqueue(_do_nothing)

    def reload_operation(self, operation_id: str) -> None:
        """Read a row that was inserted or cancelled outside the dispatcher."""
        self._enqueue(partial(self._recovery.reload_operation, operation_id))

    def reload_all(self) -> None:
        self._enqueue(self._recovery.reload_all)

    def cancel_unrecorded(self, operation: OperationRecord) -> None:
        """Cancel an operation that has no row in the store."""
        operation.cancel_requested = True
        self._enqueue(partial(self._handle_event, operation, GatewayEvent.REVIEW))

    def attach(self, link: Link[frames.ToGateway], hello: frames.Hello) -> None:
        """Start using `link`, whose `hello` is authenticated."""
        self._outbox.link = link
        link.peer_clock = hello.clock
        self._enqueue(partial(self._complete_handshake, hello))

    def receive(self, frame: frames.ToGateway) -> Awaitable[None] | None:
        """Process `frame`. For backpressure, the link awaits the result unless it is None."""
        if isinstance(frame, frames.StreamFrame):
            self.streams.handle_frame(frame)
            return None
        self._enqueue(partial(self._handle_frame, frame))
        backlog = len(self._inbox)
        if backlog > MAX_BACKLOG or (backlog and isinstance(frame, frames.OutputFrame)):
            return self._wait_for_backlog()
        return None

    def detach(self) -> None:
        """Record that the link has closed."""
        self._enqueue(self._handle_disconnect)

    def retire(self, reason: str, final: bool = False) -> None:
        """Stop permanently and close the link. With `final`, the worker is told to exit."""
        if self.retired:
            return
        self.retired = True
        self.streams.close()
        self._tasks.cancel()
        if self._inbox_task:
            self._inbox_task.cancel()
        for timer in self._timers.values():
            timer.cancel()
        if link := self._outbox.link:
            link.send(frames.Disconnect(reason, final))
            link.close(reason)
        for operation_id in self._by_id:
            self._notifier.wake(self.worker.id, operation_id)

    def _retire_after_error(self, error: OwnershipLostError | StoreError) -> None:
        reason = "its store failed" if isinstance(error, StoreError) else TAKEOVER_REASON
        logs.log_event(
            "dispatcher_stopped", logging.WARNING, worker=self.worker.id, cause=str(error) or reason
        )
        self.retire(reason)

    # The inbox.

    def _enqueue(self, step: Step) -> None:
        if self.retired:
            return
        self._inbox.append(step)
        if len(self._inbox) == 1:
            self._inbox_task = asyncio.Task(self._drain_inbox(), loop=self._loop, eager_start=True)

    def _enqueue_later(self, delay: float, step: Step) -> asyncio.TimerHandle:
        return self._loop.call_later(delay, self._enqueue, step)

    async def _drain_inbox(self) -> None:
        try:
            while self._inbox and not self.retired:
                await self._inbox[0]()
                await self._process_queue()
                self._inbox.popleft()
        except (OwnershipLostError, StoreError) as error:
            self._retire_after_error(error)
        except Exception:
            logs.logger.exception("dispatcher step failed")
            self.retire("the gateway had an internal error")

    async def _process_queue(self) -> None:
        """Start every ready operation. Review new ones last, so only those waiting get a timer."""
        while True:
            if self.connected and (operation_id := self._scheduler.start_next()):
                await self._handle_event(self._by_id[operation_id], GatewayEvent.SLOT_GRANTED)
            elif self._unreviewed:
                await self._review_new_operation(self._unreviewed.popleft())
            else:
                return

    async def _wait_for_backlog(self) -> None:
        reached = asyncio.Event()

        async def set_reached() -> None:
            reached.set()

        self._enqueue(set_reached)
        await reached.wait()

    # Events of the link.

    async def _complete_handshake(self, hello: frames.Hello) -> None:
        unknown_ids = await self._recovery.reconcile_hello(hello)
        self.worker.away_since = None
        await self._save_worker(hello.offer)
        output_positions = {
            retained.id: self._by_id[retained.id].output_end
            for retained in hello.retained
            if retained.id in self._by_id
        }
        self._outbox.send(
            frames.HelloAck(
                self.worker.epoch,
                output_positions,
                self._store.output.retention,
                lane_git=self._settings.has_late_features,
                features=tuple(frames.GatewayFeature),
            )
        )
        self.streams.link = self._outbox.link
        self._notifier.wake(self.worker.id, "")
        for operation_id in unknown_ids:
            self._outbox.send(frames.Cancel(operation_id))
        await self._broadcast_event(GatewayEvent.REVIEW)

    async def _handle_disconnect(self) -> None:
        self._outbox.link = None
        self.streams.close()
        self.worker.away_since = clock.get_time()
        await self._save_worker()
        for operation_id in self._by_id:
            self._rpc_server.cancel_all(operation_id)
        await self._broadcast_event(GatewayEvent.LINK_LOST)
        await self._broadcast_event(GatewayEvent.REVIEW)

    async def _save_worker(self, offer: Offer | None = None) -> None:
        if offer:
            self.worker.offer = offer
            self._scheduler.capacity = get_pool_capacities(offer)
        if not await self._store.workers.save_worker(self.worker):
            raise OwnershipLostError
        self._notifier.publish(self.worker.id)

    async def _handle_frame(self, frame: frames.ToDispatcher) -> None:
        if isinstance(frame, frames.OfferChanged):
            await self._save_worker(frame.offer)
        elif operation := self._by_id.get(frame.id):
            if operation.status == "queued":
                return  # The frame belongs to an earlier attempt.
            match frame:
                case frames.Finished():
                    if frame.chunks:
                        await self.live_operations.append_output(operation, frame.chunks)
                    operation.output_end = max(operation.output_end, frame.output_end)
                    await self._handle_event(operation, frame)
                case frames.OutputFrame():
                    await self.live_operations.append_output(operation, frame.chunks)
                case frames.RpcRequest():
                    self._rpc_server.start_request(operation, frame)
                case frames.RpcCancel():
                    self._rpc_server.cancel_request(operation.id, frame.number)
                case _:
                    await self._handle_event(operation, frame)
        elif frame.id in self._scheduler and isinstance(frame, frames.Finished | frames.Declined):
            # Only the worker knew this operation. Its lock was held since the handshake.
            self._scheduler.remove(frame.id)
            self._outbox.acknowledge_later(frame.id)

    # Events of one operation.

    def _add_operation(self, operation: OperationRecord) -> None:
        if operation.id not in self._by_id:
            self.live_operations.add(operation)
            self._unreviewed.append(operation)

    async def _review_new_operation(self, operation: OperationRecord) -> None:
        if queue_position := self._scheduler.get_queue_position(operation.id):
            blocker = self._by_id.get(queue_position.blocked_by or "")
            log_waiting(operation, queue_position.position, blocker)
        await self._handle_event(operation, GatewayEvent.REVIEW)

    async def _broadcast_event(self, event: GatewayEvent) -> None:
        for operation in list(self._by_id.values()):
            await self._handle_event(operation, event)

    async def _handle_event(self, operation: OperationRecord, event: OperationEvent) -> None:
        """Apply the transition that `event` causes, then send its frames and set its timers."""
        if (live_operation := self._by_id.get(operation.id)) is not operation:
            if live_operation is None:  # It was ended outside the dispatcher.
                self._cancel_timer(operation.id)
            return
        was_declined = operation.decline is not None
        transition = get_transition(operation, event, self._get_worker_state(), clock.get_time())
        if not await self.live_operations.apply(operation, transition):
            await self._handle_event(operation, GatewayEvent.REVIEW)
            return
        if transition.update or event is GatewayEvent.REVIEW:
            self._cancel_timer(operation.id)
        if transition.review_at is not None:
            # The extra millisecond keeps the timer from firing just before the deadline.
            self._timers[operation.id] = self._enqueue_later(
                transition.review_at - clock.get_time() + 0.001,
                partial(self._handle_event, operation, GatewayEvent.REVIEW),
            )
        for effect in transition.effects:
            match effect:
                case Effect.SEND_START:
                    self._outbox.send_start(operation, self.worker.epoch)
                case Effect.RELEASE:
                    self._rpc_server.cancel_all(operation.id)
                case Effect.ACKNOWLEDGE:
                    self._outbox.acknowledge_later(operation.id)
                case Effect.SEND_CANCEL:
                    self._outbox.send(frames.Cancel(operation.id))
                case Effect.REQUEUE:
                    await self._schedule_retry(operation, was_declined)

    async def _schedule_retry(self, operation: OperationRecord, was_declined: bool) -> None:
        """Set the timers of a requeued operation. Only its first decline is logged."""
        self._rpc_server.cancel_all(operation.id)
        if decline := operation.decline:
            if not was_declined:
                logs.log_event(
                    "declined", id=operation.id, worker=self.worker.id, reason=decline.reason
                )
            backoff = min(MAX_BACKOFF_SECONDS, BACKOFF_SECONDS_PER_ATTEMPT * operation.attempt)
            self._enqueue_later(backoff, partial(self._end_backoff, operation.id))
        await self._handle_event(operation, GatewayEvent.REVIEW)

    async def _end_backoff(self, operation_id: str) -> None:
        if operation_id in self._by_id:
            self._scheduler.resume(operation_id)

    def _cancel_timer(self, operation_id: str) -> None:
        if timer := self._timers.pop(operation_id, None):
            timer.cancel()

    def _get_worker_state(self) -> WorkerState:
        worker = self.worker
        return WorkerState(
            worker.incarnation,
            worker.away_since,
            worker.get_offline_time(self._settings.offline_after_ms),
            self._grace_deadline,
            worker.away_since is not None and self._outbox.link is not None,
        )


async def _do_nothing() -> None:
    """An empty step. After every step, the dispatcher starts the operations that are ready."""
