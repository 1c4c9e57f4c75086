"""Decides which of a worker's operations may start next. It has no clock and does no I/O.

1. Operations whose claims conflict never run together. Those of one principal start in order of
   arrival, and principals take turns (`checkout_lock.py`).
2. No pool has more slots in use than its capacity, and a principal gets only a share of the
   detached slots. A principal and a workspace each get only a share of the read slots.
3. `start_next` returns every operation that rules 1 and 2 allow.
4. A pool's free slots go to principals in round-robin order.

An operation is *ready* when rule 1 allows it to start. Only the head of a backlog can be ready,
so the cost of an event does not grow with the length of the queue.
"""

from bisect import insort
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

from workbridge.gateway.dispatch.checkout_lock import (
    CheckoutLock,
    Order,
    QueueEntry,
    find_index,
    get_order,
    remove_entry,
)
from workbridge.protocol.claims import Claim, Pool

# A principal gets a detached slot only while it holds fewer than this many per free slot. Detached
# commands run for hours and are never preempted, so slots must stay free for later principals.
DETACHED_SHARE_RATIO = 3
# The same for the read slots of a principal, and of a workspace. For both together it is 1.
READ_SHARE_RATIO = 7


class QueuePosition(NamedTuple):
    position: int
    """Starts at 1."""
    blocked_by: str | None


def _decrement_count(counts: Counter[str], principal: str) -> None:
    counts[principal] -= 1
    if not counts[principal]:
        del counts[principal]


class Scheduler:
    def __init__(self, capacity: Mapping[Pool, int]) -> None:
        self.capacity = capacity
        self.waiting_counts: Counter[str] = Counter()
        """The number of queued or suspended operations, by principal."""
        self.suspended_counts = dict.fromkeys(Pool, 0)
        self._entries: dict[str, QueueEntry] = {}
        self._locks: dict[tuple[str, str], CheckoutLock] = {}
        self._slot_holders: dict[Pool, dict[str, QueueEntry]] = {pool: {} for pool in Pool}
        self._ready_queues: dict[Pool, dict[str, list[QueueEntry]]] = {pool: {} for pool in Pool}
        """By pool and principal. The first principal of a pool gets its next slot."""
        self._detached_counts: Counter[str] = Counter()
        """The detached slots in use, by principal."""
        self._sequence_numbers = count()
        self._latest_arrival_time = 0.0

    def __contains__(self, operation_id: str) -> bool:
        return operation_id in self._entries

    def add(
        self,
        operation_id: str,
        principal: str,
        claim: Claim,
        arrival_time: float,
        running: bool = False,
    ) -> None:
        """Queue an operation or, with `running`, record that it has started already."""
        order = (arrival_time, next(self._sequence_numbers))
        self._latest_arrival_time = max(self._latest_arrival_time, arrival_time)
        entry = QueueEntry(operation_id, principal, claim, order, turn=order)
        self._entries[operation_id] = entry
        self._link_entry(entry, running)

    def remove(self, operation_id: str) -> None:
        """Remove an operation, whether or not it ran."""
        entry = self._entries.pop(operation_id)
        # A contender that never ran passes its turn on. Otherwise its successor goes last.
        last_turn = (self._latest_arrival_time, next(self._sequence_numbers))
        next_turn = entry.turn if entry.contending else last_turn
        self._unlink_entry(entry)
        self._update_readiness(entry, next_turn)

    def suspend(self, operation_id: str) -> None:
        """Release the slot of a running operation but not its lock, until `requeue` or `remove`."""
        entry = self._entries[operation_id]
        self._release_slot(entry)
        entry.suspended = True
        self.suspended_counts[entry.claim.pool] += 1
        self.waiting_counts[entry.principal] += 1

    def requeue(self, operation_id: str, paused: bool) -> None:
        """Return a running operation to its queue position. If `paused`, it waits for `resume`."""
        entry = self._entries[operation_id]
        self._unlink_entry(entry)
        entry.paused = paused
        self._link_entry(entry, running=False)

    def resume(self, operation_id: str) -> None:
        entry = self._entries[operation_id]
        entry.paused = False
        self._update_readiness(entry, entry.turn)

    def start_next(self) -> str | None:
        """Mark the next operation as running and return its id, or None if none may start."""
        if not self.waiting_counts:
            return None
        for pool, queues in self._ready_queues.items():
            if not queues or not self.has_free_slot(pool):
                continue
            for principal, queue in queues.items():
                if entry := self._find_startable(queue):
                    queues[principal] = queues.pop(principal)  # Move it to the end of the rotation.
                    self._unlink_entry(entry)
                    self._link_entry(entry, running=True)
                    return entry.id
        return None

    def is_uncontended(self, principal: str, claim: Claim) -> bool:
        """Return whether a new operation can be added as running, because nothing competes."""
        return (
            not self.waiting_counts
            and not (claim.takes_lock and (claim.key.workspace, claim.key.instance) in self._locks)
            and self._has_slot_for(principal, claim)
        )

    def can_start_now(self, principal: str, claim: Claim, pending_claims: Sequence[Claim]) -> bool:
        """Return whether a new operation would start at once, even after `pending_claims`."""
        if any(map(claim.conflicts_with, pending_claims)):
            return False
        lock = self._locks.get((claim.key.workspace, claim.key.instance))
        if lock and not lock.is_free_for(claim):
            return False
        pool = claim.pool
        reserved_count = sum(pending.pool is pool for pending in pending_claims) + sum(
            len(queue) for queue in self._ready_queues[pool].values() if self._find_startable(queue)
        )
        if claim.key.instance:
            # It may be suspended, which frees its slot. This keeps the suspended ones bounded.
            reserved_count += self.suspended_counts[pool]
        return self._has_slot_for(principal, claim, reserved_count)

    def count_used_slots(self, pool: Pool) -> int:
        return len(self._slot_holders[pool])

    def has_free_slot(self, pool: Pool) -> bool:
        return len(self._slot_holders[pool]) < self.capacity[pool]

    def get_queue_position(self, operation_id: str) -> QueuePosition | None:
        """Return the position in the queue for the lock or, if that is free, for a slot.

        Return None unless the operation is queued.
        """
        entry = self._entries.get(operation_id)
        if entry is None or entry.running:
            return None
        if entry.claim.takes_lock:
            lock = self._get_lock(entry)
            if blocker := lock.find_blocker(entry):
                return QueuePosition(lock.count_ahead(entry) + 1, blocker.id)
        pool = entry.claim.pool
        older_count = sum(find_index(queue, entry) for queue in self._ready_queues[pool].values())
        blocked_by = None
        if not self.has_free_slot(pool):
            blocked_by = next(iter(self._slot_holders[pool]), None)
        elif not self._has_slot_for(entry.principal, entry.claim):
            holders = self._slot_holders[pool].values()
            own_ids = (other.id for other in holders if other.principal == entry.principal)
            blocked_by = next(own_ids, None) or next(iter(self._slot_holders[pool]))
        return QueuePosition(older_count + 1, blocked_by)

    def is_blocking(self, operation_id: str) -> bool:
        """Return whether another operation waits for the lock or the slot of this running one."""
        entry = self._entries[operation_id]
        pool = entry.claim.pool
        if self._ready_queues[pool] and not self.has_free_slot(pool):
            return True
        return entry.claim.takes_lock and any(
            head.claim.conflicts_with(entry.claim) for head in self._get_lock(entry).iterate_heads()
        )

    def _find_startable(self, queue: list[QueueEntry]) -> QueueEntry | None:
        """Return the first entry of one principal's ready `queue` that may take a slot."""
        blocked_workspaces = set()
        for entry in queue:
            if entry.claim.key.workspace not in blocked_workspaces:
                if self._has_slot_for(entry.principal, entry.claim):
                    return entry
                if entry.claim.pool is not Pool.READ:
                    break
                blocked_workspaces.add(entry.claim.key.workspace)
        return None

    def _has_slot_for(self, principal: str, claim: Claim, reserved_count: int = 0) -> bool:
        """Return whether `principal` may take a slot, after `reserved_count` more are taken."""
        pool = claim.pool
        holders = self._slot_holders[pool]
        free_count = self.capacity[pool] - len(holders) - reserved_count
        if pool is Pool.READ and len(holders) >= free_count:
            own_count = workspace_count = common_count = 0
            for holder in holders.values():
                is_own = holder.principal == principal
                own_count += is_own
                if holder.claim.key.workspace == claim.key.workspace:
                    workspace_count += 1
                    common_count += is_own
            held_count = max(own_count, workspace_count)
            return common_count < free_count and held_count < READ_SHARE_RATIO * free_count
        held_count = self._detached_counts[principal] if pool is Pool.DETACHED else 0
        return held_count < DETACHED_SHARE_RATIO * free_count

    def _release_slot(self, entry: QueueEntry) -> None:
        del self._slot_holders[entry.claim.pool][entry.id]
        if entry.claim.pool is Pool.DETACHED:
            _decrement_count(self._detached_counts, entry.principal)

    def _get_lock(self, entry: QueueEntry) -> CheckoutLock:
        checkout = (entry.claim.key.workspace, entry.claim.key.instance)
        return self._locks.get(checkout) or self._locks.setdefault(checkout, CheckoutLock())

    def _link_entry(self, entry: QueueEntry, running: bool) -> None:
        """Add `entry` to the collections of running, or of waiting, operations."""
        entry.running = running
        if running:
            self._slot_holders[entry.claim.pool][entry.id] = entry
            if entry.claim.pool is Pool.DETACHED:
                self._detached_counts[entry.principal] += 1
        else:
            self.waiting_counts[entry.principal] += 1
        if entry.claim.takes_lock:
            lock = self._get_lock(entry)
            if running:
                lock.holders.append(entry)
            elif displaced_head := lock.add_waiting(entry):
                self._set_ready(displaced_head, False)
        self._update_readiness(entry, entry.turn)

    def _unlink_entry(self, entry: QueueEntry) -> None:
        """Undo `_link_entry` and `suspend`."""
        self._set_ready(entry, False)
        if entry.running and not entry.suspended:
            self._release_slot(entry)
        else:
            _decrement_count(self.waiting_counts, entry.principal)
        if entry.suspended:
            entry.suspended = False
            self.suspended_counts[entry.claim.pool] -= 1
        if entry.claim.takes_lock:
            lock = self._get_lock(entry)
            if entry.running:
                lock.holders.remove(entry)
            else:
                lock.remove_waiting(entry)

    def _update_readiness(self, entry: QueueEntry, earliest_turn: Order) -> None:
        """Recompute `ready` for the operations that a change to `entry` can affect."""
        if not entry.claim.takes_lock:
            is_queued = entry.id in self._entries and not entry.running
            self._set_ready(entry, is_queued and not entry.paused)
            return
        lock = self._get_lock(entry)
        if lock.backlogs:
            lock.update_contenders(entry.principal, earliest_turn)
            unblocked = set(lock.list_unblocked())
            for head in lock.iterate_heads():
                self._set_ready(head, not head.paused and head in unblocked)
        elif not lock.holders:
            del self._locks[entry.claim.key.workspace, entry.claim.key.instance]

    def _set_ready(self, entry: QueueEntry, ready: bool) -> None:
        if ready != entry.ready:
            entry.ready = ready
            queues = self._ready_queues[entry.claim.pool]
            if ready:
                insort(queues.setdefault(entry.principal, []), entry, key=get_order)
            else:
                remove_entry(queues, entry.principal, entry)
