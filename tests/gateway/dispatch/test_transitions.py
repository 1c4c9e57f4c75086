"""Runs the operation state machine against a model worker, over a link that can be cut.

`get_transition`, `LiveOperations` and the scheduler are real. `TransitionMachine` takes the role
of the dispatcher, with a simulated clock. Its operations are unrecorded, so they need no store.
"""

import asyncio
import math
from collections import Counter, deque
from dataclasses import dataclass
from itertools import combinations

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.harness.records import build_operation
from workbridge.gateway.dispatch.deadlines import WorkerState
from workbridge.gateway.dispatch.live_operations import LiveOperations
from workbridge.gateway.dispatch.notifier import ChangeNotifier
from workbridge.gateway.dispatch.transitions import (
    Effect,
    GatewayEvent,
    NotRetained,
    get_transition,
)
from workbridge.gateway.store.workers import WorkerRecord
from workbridge.protocol.claims import Pool
from workbridge.protocol.lifecycle import TRANSITIONS
from workbridge.protocol.link.frames import Declined, ErrorInfo, Finished, Started, Suspended
from workbridge.protocol.link.offer import Offer, WorkspaceOffer
from workbridge.protocol.results import CommandResult

OFFER = Offer((WorkspaceOffer("a", "a"), WorkspaceOffer("b", "b")), 1, 1, True, True, "none")
OFFLINE_AFTER_MS = 60_000


def build_report(operation):
    result = CommandResult(
        workspace_id=operation.workspace_id,
        exit_code=0,
        stdout="",
        stderr="",
        truncated=False,
        timed_out=False,
    )
    return Finished(operation.id, result)


@dataclass
class JournalEntry:
    attempt: int
    last_frame: Suspended | Started | Finished | None = None
    """What the worker sends again after a reconnection."""


class TransitionMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.runner = asyncio.Runner()
        self.now = 1000.0
        self.worker = WorkerRecord("laptop", b"key", None, "gw", 1, None, "0", OFFER)
        self.operations = {}
        self.journal = {}
        self.to_worker, self.to_gateway = deque(), deque()
        self.sent_attempts = set()
        self.run_counts, self.end_counts = Counter(), Counter()
        self.notifier = ChangeNotifier(database=None)
        self.notifier.on_end.append(
            lambda operation: self.end_counts.update([(operation.id, operation.status == "lost")])
        )
        self.replace_dispatcher()

    # The dispatcher.

    @property
    def connected(self):
        return self.worker.away_since is None

    def replace_dispatcher(self):
        self.live = LiveOperations(self.worker, None, self.notifier)
        self.review_times = {}
        for operation in self.operations.values():
            if not operation.ended:
                self.live.add(operation)

    def handle_event(self, operation, event):
        if operation.id not in self.live.by_id:
            return
        worker = self.worker
        state = WorkerState(
            worker.incarnation, worker.away_since, worker.get_offline_time(OFFLINE_AFTER_MS)
        )
        transition = get_transition(operation, event, state, self.now)
        if transition.update:
            assert transition.update["status"] in TRANSITIONS[operation.status]
        assert self.runner.run(self.live.apply(operation, transition))
        if transition.update or event is GatewayEvent.REVIEW:
            self.review_times[operation.id] = transition.review_at or math.inf
        for effect in transition.effects:
            if effect is Effect.SEND_START:
                assert (operation.id, operation.attempt) not in self.sent_attempts
                self.sent_attempts.add((operation.id, operation.attempt))
            if effect is Effect.REQUEUE:
                self.handle_event(operation, GatewayEvent.REVIEW)
            elif self.connected:
                self.to_worker.append((effect, operation.id, operation.attempt))

    def broadcast_event(self, event):
        for operation in list(self.live.by_id.values()):
            self.handle_event(operation, event)

    def start_ready_operations(self):
        while self.connected and (operation_id := self.live.scheduler.start_next()):
            self.handle_event(self.operations[operation_id], GatewayEvent.SLOT_GRANTED)

    @initialize(workspace_id=st.sampled_from("ab"))
    def submit_first_command(self, workspace_id):
        self.submit_operation(Pool.COMMAND, workspace_id, 30)

    @rule(
        pool=st.sampled_from([Pool.COMMAND, Pool.COMMAND, Pool.WRITE, Pool.READ]),
        workspace_id=st.sampled_from("ab"),
        queue_wait=st.sampled_from([0.001, 30, 1000]),
    )
    def submit_operation(self, pool, workspace_id, queue_wait):
        operation = build_operation(
            id=f"op{len(self.operations)}",
            pool=str(pool),
            workspace_id=workspace_id,
            created_at=self.now,
            queue_deadline=self.now + queue_wait,
            timeout_ms=10_000,
            recorded=False,
        )
        self.operations[operation.id] = operation
        self.live.add(operation)
        self.start_ready_operations()
        self.handle_event(operation, GatewayEvent.REVIEW)

    @precondition(lambda self: self.live.by_id)
    @rule(data=st.data())
    def cancel_operation(self, data):
        operation = self.operations[data.draw(st.sampled_from(sorted(self.live.by_id)))]
        operation.cancel_requested = True
        self.handle_event(operation, GatewayEvent.REVIEW)
        self.start_ready_operations()

    @rule(duration=st.sampled_from([1, 20, 100]))
    def advance_clock(self, duration):
        self.now += duration
        for operation in list(self.live.by_id.values()):
            self.live.scheduler.resume(operation.id)
            if self.review_times.get(operation.id, math.inf) <= self.now:
                self.handle_event(operation, GatewayEvent.REVIEW)
        self.start_ready_operations()

    # The link.

    @precondition(lambda self: self.to_gateway)
    @rule(duplicate=st.booleans())
    def deliver_to_gateway(self, duplicate):
        frame = self.to_gateway.popleft()
        for _ in range(1 + duplicate):
            self.handle_event(self.operations[frame.id], frame)
            self.start_ready_operations()

    def deliver_to_worker(self):
        while self.to_worker:
            effect, operation_id, attempt = self.to_worker.popleft()
            entry = self.journal.get(operation_id)
            if effect is Effect.SEND_START:
                assert entry is None, "started an operation that the worker still has"
                self.journal[operation_id] = JournalEntry(attempt)
            elif effect is Effect.ACKNOWLEDGE:
                assert isinstance(self.journal.pop(operation_id).last_frame, Finished)
            elif effect is Effect.SEND_CANCEL and entry and self.is_preparing(entry):
                self.send_frame(Finished(operation_id, error=ErrorInfo("CANCELLED", "cancelled")))

    @precondition(lambda self: self.connected)
    @rule()
    def disconnect(self):
        self.worker.away_since = self.now
        self.to_worker.clear()
        self.to_gateway.clear()
        for operation_id in list(self.journal):
            if self.operations[operation_id].pool == Pool.READ:
                del self.journal[operation_id]
        self.broadcast_event(GatewayEvent.LINK_LOST)
        self.broadcast_event(GatewayEvent.REVIEW)

    @precondition(lambda self: not self.connected)
    @rule(journal_lost=st.booleans())
    def reconnect(self, journal_lost):
        incarnation = self.worker.incarnation + "+" * journal_lost
        if journal_lost:
            self.journal.clear()
        self.replace_dispatcher()
        for operation in self.operations.values():
            if operation.id not in self.journal:
                self.handle_event(operation, NotRetained(incarnation))
            elif operation.status == "lost":
                self.live.add(operation)
            elif operation.ended:  # Its acknowledgement was dropped.
                del self.journal[operation.id]
        self.worker.incarnation, self.worker.away_since = incarnation, None
        self.to_gateway += [entry.last_frame for entry in self.journal.values() if entry.last_frame]
        self.broadcast_event(GatewayEvent.REVIEW)
        self.start_ready_operations()

    # The worker.

    @staticmethod
    def is_preparing(entry):
        return not isinstance(entry.last_frame, Started | Finished)

    def send_frame(self, frame):
        is_read = self.operations[frame.id].pool == Pool.READ
        self.journal[frame.id].last_frame = frame
        if isinstance(frame, Declined) or (is_read and isinstance(frame, Finished)):
            del self.journal[frame.id]
        if self.connected:
            self.to_gateway.append(frame)

    def advance_operation(self, operation_id, first_action):
        """Take the operation's next step. `first_action` applies if it has taken none."""
        entry, operation = self.journal[operation_id], self.operations[operation_id]
        match entry.last_frame, first_action:
            case None, "suspend":
                self.send_frame(Suspended(operation_id, entry.attempt))
            case (None, "decline") | (Suspended(), _):
                self.send_frame(Declined(operation_id, entry.attempt, "busy"))
            case None, "run":
                self.run_counts[operation_id] += operation.pool != Pool.READ
                self.send_frame(Started(operation_id))
            case Started(), _:
                self.send_frame(build_report(operation))

    @precondition(lambda self: self.journal or self.to_worker)
    @rule(data=st.data(), first_action=st.sampled_from(["run", "run", "suspend", "decline"]))
    def step_worker(self, data, first_action):
        self.deliver_to_worker()
        if self.journal:
            self.advance_operation(data.draw(st.sampled_from(sorted(self.journal))), first_action)

    # The guarantees.

    @invariant()
    def check_nothing_runs_or_ends_twice(self):
        assert max(self.run_counts.values(), default=0) <= 1
        assert max(self.end_counts.values(), default=0) <= 1

    @invariant()
    def check_not_started_is_true(self):
        for operation in self.operations.values():
            error = msgspec.json.decode(operation.error or b"{}")
            if operation.status == "queued" or error.get("outcome") == "not_started":
                assert self.run_counts[operation.id] == 0

    @invariant()
    def check_conflicting_operations_do_not_overlap(self):
        claims = [
            self.operations[operation_id].claim
            for operation_id, entry in self.journal.items()
            if not isinstance(entry.last_frame, Finished)
        ]
        assert not any(first.conflicts_with(second) for first, second in combinations(claims, 2))

    @invariant()
    def check_locks_are_released(self):
        for operation in self.operations.values():
            if operation.status != "lost":
                assert (operation.id in self.live.scheduler) != operation.ended

    @invariant()
    def check_every_wait_has_a_deadline(self):
        for operation in self.operations.values():
            if not operation.ended and (operation.status == "queued" or not self.connected):
                assert self.review_times[operation.id] < math.inf

    def teardown(self):
        """Check that every operation ends, and releases its slot, once the faults stop."""
        with self.runner:
            if not self.connected:
                self.reconnect(journal_lost=False)
            for _ in range(4 * len(self.operations) + 4):
                self.advance_clock(0.01)
                self.deliver_to_worker()
                for operation_id in list(self.journal):
                    self.advance_operation(operation_id, "run")
                while self.to_gateway:
                    self.deliver_to_gateway(duplicate=False)
        assert all(operation.ended for operation in self.operations.values())
        assert not self.live.by_id
        assert not any(map(self.live.scheduler.count_used_slots, Pool))
        self.check_nothing_runs_or_ends_twice()
        self.check_not_started_is_true()


TestTransitions = TransitionMachine.TestCase
TestTransitions.settings = settings(max_examples=100, stateful_step_count=40)

CONNECTED = WorkerState("0", None, math.inf)


def test_a_short_queue_wait_does_not_expire_during_admission():
    operation = build_operation(created_at=0.0, queue_deadline=0.001)
    immediate = get_transition(operation, GatewayEvent.SLOT_GRANTED, CONNECTED, 0.01)
    late = get_transition(operation, GatewayEvent.SLOT_GRANTED, CONNECTED, 1.0)
    assert immediate.effects == (Effect.SEND_START,)
    assert late.update["ending"] == "WORKSPACE_QUEUE_TIMEOUT"


def test_a_suspension_that_ends_at_the_queue_deadline_leaves_time_to_start():
    operation = build_operation(
        created_at=0.0, status="dispatched", attempt=1, dispatched_at=10.0, suspended=True
    )
    transition = get_transition(operation, Declined(operation.id, 1, "ready"), CONNECTED, 30.0)
    assert transition.update == {"status": "queued", "queue_deadline": 35.0}
    assert transition.decline is None
