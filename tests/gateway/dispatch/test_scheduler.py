"""Compares the scheduler with a brute-force model of its rules."""

import sys
from collections import Counter
from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from workbridge.gateway.dispatch.scheduler import Scheduler
from workbridge.protocol.claims import Claim, IsolationKey, Pool

CAPACITY = {Pool.READ: 2, Pool.WRITE: 2, Pool.COMMAND: 2, Pool.DETACHED: 4, Pool.WATCH: 1}
PRINCIPALS = ["ada", "bo", "cy"]


@dataclass
class ModelOperation:
    id: str
    principal: str
    claim: Claim
    order: tuple
    turn: tuple | None = None
    """Its rank at the lock, while no operation of its own principal precedes it."""
    running: bool = False
    suspended: bool = False
    paused: bool = False


def is_conflict(first, second):
    first_key, second_key = first.claim.key, second.claim.key
    both_lock = {first.claim.pool, second.claim.pool} <= {Pool.WRITE, Pool.COMMAND}
    same_checkout = (
        first_key.workspace == second_key.workspace and first_key.instance == second_key.instance
    )
    sibling_lanes = len({first_key.worktree, second_key.worktree} - {""}) == 2
    return first is not second and both_lock and same_checkout and not sibling_lanes


class SchedulerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(CAPACITY)
        self.operations = {}
        self.now = self.latest_arrival_time = 0
        # By pool and principal: how many slots went to others while it had a ready operation.
        self.skip_counts = Counter()

    def select_operations(self, **attributes):
        return [
            operation
            for operation in self.operations.values()
            if attributes.items() <= vars(operation).items()
        ]

    def draw_operation(self, data, **attributes):
        return data.draw(st.sampled_from(self.select_operations(**attributes)))

    def update_turns(self, earliest_turn):
        for operation in self.select_operations(running=False):
            if any(
                is_conflict(operation, other) and (other.running or other.order < operation.order)
                for other in self.select_operations(principal=operation.principal)
            ):
                operation.turn = None
            elif operation.turn is None:
                operation.turn = max(operation.order, earliest_turn)

    def has_slot_for(self, operation):
        pool = operation.claim.pool
        slot_holders = self.select_operations(running=True, suspended=False)
        principals = [other.principal for other in slot_holders if other.claim.pool is pool]
        free_count = CAPACITY[pool] - len(principals)
        if pool is Pool.DETACHED:
            return principals.count(operation.principal) < 3 * free_count
        if pool is Pool.READ:
            holders = [
                (other.principal, other.claim.key.workspace)
                for other in slot_holders
                if other.claim.pool is pool
            ]
            return holders.count((operation.principal, operation.claim.key.workspace)) < free_count
        return free_count > 0

    def list_ready(self):
        contenders = [operation for operation in self.operations.values() if operation.turn]
        return [
            operation
            for operation in contenders
            if not (operation.running or operation.paused)
            and not any(
                is_conflict(operation, other)
                and (other.running or (other.turn, other.order) < (operation.turn, operation.order))
                for other in contenders
            )
        ]

    def start_all(self):
        while True:
            ready = self.list_ready()
            candidates = {(operation.claim.pool, operation.principal) for operation in ready}
            self.skip_counts = Counter({key: self.skip_counts[key] for key in candidates})
            if (operation_id := self.scheduler.start_next()) is None:
                return
            operation = self.operations[operation_id]
            assert operation in ready, "started out of order, or despite a conflict"
            assert self.has_slot_for(operation), "exceeded its pool's capacity or its share"
            self.skip_counts.update(
                {(other.claim.pool, other.principal) for other in ready if self.has_slot_for(other)}
                & {(operation.claim.pool, principal) for principal in PRINCIPALS}
            )
            operation.running = True
            del self.skip_counts[operation.claim.pool, operation.principal]

    @rule(
        principal=st.sampled_from(PRINCIPALS),
        workspace=st.sampled_from("aaabc"),
        instance=st.sampled_from(["", "", "i"]),
        lane=st.sampled_from(["", "", "x", "y"]),
        pool=st.sampled_from([Pool.COMMAND] * 5 + [Pool.DETACHED] * 2 + list(Pool)),
        age=st.sampled_from([0, 0, 0, 5]),  # A repeated call keeps its first arrival time.
    )
    def add_operation(self, principal, workspace, instance, lane, pool, age):
        self.now += 1
        claim = Claim(IsolationKey(workspace, instance, lane), pool)
        operation = ModelOperation(f"op{self.now}", principal, claim, (self.now - age, self.now))
        self.operations[operation.id] = operation
        self.latest_arrival_time = max(self.latest_arrival_time, operation.order[0])
        is_start_predicted = self.scheduler.can_start_now(principal, claim, ())
        is_granted = self.scheduler.is_uncontended(principal, claim)
        self.scheduler.add(operation.id, principal, claim, operation.order[0], is_granted)
        self.update_turns(operation.order)
        if is_granted:
            assert self.list_ready() == [operation]
            assert self.has_slot_for(operation)
            operation.running = True
        self.start_all()
        if is_start_predicted:
            assert operation.running
        elif operation.running and not instance:
            assert any(is_conflict(operation, other) for other in self.operations.values())

    def remove_from_queue(self, operation):
        self.now += 1
        self.scheduler.remove(self.operations.pop(operation.id).id)
        unused_turn = None if operation.running else operation.turn
        self.update_turns(unused_turn or (self.latest_arrival_time, self.now))

    @precondition(lambda self: self.operations)
    @rule(data=st.data())
    def remove_operation(self, data):
        self.remove_from_queue(self.draw_operation(data))
        self.start_all()

    @precondition(lambda self: self.select_operations(running=True))
    @rule(data=st.data(), paused=st.booleans())
    def requeue_operation(self, data, paused):
        operation = self.draw_operation(data, running=True)
        operation.running, operation.suspended, operation.paused = False, False, paused
        self.scheduler.requeue(operation.id, paused)
        self.update_turns(operation.turn)
        self.start_all()

    @precondition(lambda self: self.select_operations(running=True, suspended=False))
    @rule(data=st.data())
    def suspend_operation(self, data):
        operation = self.draw_operation(data, running=True, suspended=False)
        operation.suspended = True
        self.scheduler.suspend(operation.id)
        self.start_all()

    @precondition(lambda self: self.select_operations(paused=True))
    @rule(data=st.data())
    def resume_operation(self, data):
        operation = self.draw_operation(data, paused=True)
        operation.paused = False
        self.scheduler.resume(operation.id)
        self.start_all()

    @invariant()
    def check_running_operations_do_not_conflict(self):
        running = self.select_operations(running=True)
        assert not any(is_conflict(first, second) for first in running for second in running)

    @invariant()
    def check_pools_are_within_capacity_and_no_ready_operation_has_a_slot(self):
        slot_holders = self.select_operations(running=True, suspended=False)
        used_slots = Counter(operation.claim.pool for operation in slot_holders)
        for pool, capacity in CAPACITY.items():
            assert self.scheduler.count_used_slots(pool) == used_slots[pool] <= capacity
        assert not any(map(self.has_slot_for, self.list_ready()))

    @invariant()
    def check_no_ready_principal_waits_more_than_one_round(self):
        assert max(self.skip_counts.values(), default=0) < len(PRINCIPALS)

    @invariant()
    def check_queued_and_suspended_operations_are_counted(self):
        suspended = self.select_operations(suspended=True)
        waiting = self.select_operations(running=False) + suspended
        expected_waiting = Counter(operation.principal for operation in waiting)
        expected_suspended = Counter(operation.claim.pool for operation in suspended)
        assert self.scheduler.waiting_counts == expected_waiting
        assert Counter(self.scheduler.suspended_counts) == expected_suspended

    @invariant()
    def check_every_queued_operation_has_a_blocker(self):
        for operation in self.select_operations(running=False, paused=False):
            position, blocker_id = self.scheduler.get_queue_position(operation.id)
            blocker = self.operations[blocker_id]
            holds_slot = blocker.running and not blocker.suspended
            assert position >= 1
            assert is_conflict(operation, blocker) or (
                holds_slot and blocker.claim.pool is operation.claim.pool
            )

    def teardown(self):
        """Check that every operation starts once arrivals stop."""
        for operation in self.select_operations(paused=True):
            operation.paused = False
            self.scheduler.resume(operation.id)
        while self.operations:
            self.start_all()
            self.remove_from_queue(self.select_operations(running=True)[0])


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=60, stateful_step_count=60)


def build_command_claim(workspace, lane=""):
    return Claim(IsolationKey(workspace, "", lane), Pool.COMMAND)


def test_one_principals_backlog_does_not_starve_another():
    scheduler = Scheduler(CAPACITY | {Pool.COMMAND: 1})
    for index in range(20):
        scheduler.add(f"ada{index}", "ada", build_command_claim(f"w{index}"), index)
    scheduler.add("bo", "bo", build_command_claim("other"), 99)
    scheduler.remove(scheduler.start_next())
    assert scheduler.start_next() == "bo"


def test_a_queued_parent_checkout_blocks_newer_lanes():
    scheduler = Scheduler(CAPACITY)
    scheduler.add("x", "ada", build_command_claim("w", "x"), 1)
    assert scheduler.start_next() == "x"
    assert not scheduler.is_blocking("x")
    scheduler.add("parent", "ada", build_command_claim("w"), 2)
    scheduler.add("y", "ada", build_command_claim("w", "y"), 3)
    assert scheduler.start_next() is None
    assert scheduler.is_blocking("x")
    assert scheduler.get_queue_position("y").blocked_by == "parent"


def add_commands(scheduler, principals, first_index=0):
    """Queue a command in one workspace for each of `principals`. Its id is `principal:index`."""
    for index, principal in enumerate(principals, first_index):
        scheduler.add(f"{principal}:{index}", principal, build_command_claim("w"), index)


@given(st.lists(st.sampled_from([*PRINCIPALS, "ada", "ada", None]), max_size=40))
def test_principals_take_turns_in_their_own_order_and_positions_predict_it(events):
    """Each of `events` is the principal of an arrival, or None for the end of a command."""
    scheduler, running_id = Scheduler(CAPACITY), None
    backlogs = {principal: [] for principal in PRINCIPALS}
    # By principal: who has started since its oldest waiting command became that.
    overtakers = {principal: [] for principal in PRINCIPALS}

    def start_next():
        if operation_id := scheduler.start_next():
            principal = operation_id.partition(":")[0]
            assert operation_id == backlogs[principal].pop(0)
            for other in filter(backlogs.get, PRINCIPALS):
                assert principal not in overtakers[other]
                overtakers[other].append(principal)
            overtakers[principal].clear()
        return operation_id

    for index, principal in enumerate(events):
        if principal:
            add_commands(scheduler, [principal], index)
            backlogs[principal].append(f"{principal}:{index}")
        elif running_id:
            scheduler.remove(running_id)
            running_id = None
        running_id = running_id or start_next()

    ids_by_position = {
        scheduler.get_queue_position(operation_id).position: operation_id
        for backlog in backlogs.values()
        for operation_id in backlog
    }
    for position in range(1, sum(map(len, backlogs.values())) + 1):
        scheduler.remove(running_id)
        running_id = start_next()
        assert running_id == ids_by_position[position]


def test_the_calls_per_event_do_not_grow_with_the_backlog():
    def count_calls(backlog_length):
        scheduler, events = Scheduler(CAPACITY), Counter()
        add_commands(scheduler, ["ada", "bo"] * backlog_length)
        sys.setprofile(lambda frame, event, argument: events.update([event]))
        try:
            add_commands(scheduler, ["cy", "ada"], 2 * backlog_length)
            scheduler.get_queue_position(f"ada:{2 * backlog_length + 1}")
            for _ in range(5):
                scheduler.remove(scheduler.start_next())
        finally:
            sys.setprofile(None)
        return events["call"]

    assert count_calls(2000) == count_calls(10)


def test_each_principal_leaves_detached_slots_for_the_next():
    scheduler = Scheduler(CAPACITY | {Pool.DETACHED: 16})
    claim, started_counts = Claim(IsolationKey("w"), Pool.DETACHED), []
    for principal in PRINCIPALS:
        for index in range(20):
            scheduler.add(f"{principal}{index}", principal, claim, index)
        started_counts.append(len(list(iter(scheduler.start_next, None))))
    assert started_counts == [12, 3, 1]
    scheduler.remove("ada0")
    assert scheduler.start_next() == "cy1"
