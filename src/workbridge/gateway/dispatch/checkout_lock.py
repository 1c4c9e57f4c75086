"""The lock of one checkout, at which principals take turns.

Each principal has a *backlog* of waiting operations, in order of arrival. An operation becomes a
*contender* once no older or running operation of its own principal conflicts with it. Contenders
get the lock in the order of their `turn`, so a backlog delays others by one operation per lane.

Only the heads of backlogs are examined, so the cost of an event depends on the number of
principals and lanes, and not on the number of waiting operations.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from operator import attrgetter

from msgspec import Struct, field

from workbridge.protocol.claims import Claim

type Order = tuple[float, int]
"""An arrival time, and a sequence number that breaks ties."""

get_order = attrgetter("order")


class QueueEntry(Struct, eq=False):
    id: str
    principal: str
    claim: Claim
    order: Order
    turn: Order
    """When it last became a contender. Never before `order`."""
    contending: bool = False
    running: bool = False
    """It holds its lock and, unless it is `suspended`, a slot."""
    suspended: bool = False
    paused: bool = False
    """It keeps its queue position but may not start."""
    ready: bool = False


def find_index(queue: list[QueueEntry], entry: QueueEntry) -> int:
    return bisect_left(queue, entry.order, key=get_order)


def remove_entry(queues: dict[str, list[QueueEntry]], key: str, entry: QueueEntry) -> None:
    del queues[key][find_index(queues[key], entry)]
    if not queues[key]:
        del queues[key]


def _get_rank(entry: QueueEntry) -> tuple[Order, Order]:
    """Return the sort key of waiting entries: contenders by `turn`, then the rest by `order`."""
    return (entry.turn if entry.contending else (math.inf, 0), entry.order)


def _find_conflict(claim: Claim, entries: Iterable[QueueEntry]) -> QueueEntry | None:
    for entry in entries:
        if entry.claim.conflicts_with(claim):
            return entry
    return None


class CheckoutLock(Struct):
    """The lock-taking operations of one checkout and of the lanes (worktrees) inside it."""

    backlogs: dict[str, dict[str, list[QueueEntry]]] = field(default_factory=dict)
    """The waiting operations by principal and lane. The lane of the checkout itself is empty."""
    holders: list[QueueEntry] = field(default_factory=list)

    def add_waiting(self, entry: QueueEntry) -> QueueEntry | None:
        """Add `entry` to its backlog. Return the head that it displaces, if any."""
        lanes = self.backlogs.setdefault(entry.principal, {})
        backlog = lanes.setdefault(entry.claim.key.worktree, [])
        insort(backlog, entry, key=get_order)
        if backlog[0] is not entry or len(backlog) == 1:
            return None
        backlog[1].contending = False
        return backlog[1]

    def remove_waiting(self, entry: QueueEntry) -> None:
        entry.contending = False
        remove_entry(self.backlogs[entry.principal], entry.claim.key.worktree, entry)
        if not self.backlogs[entry.principal]:
            del self.backlogs[entry.principal]

    def update_contenders(self, principal: str, earliest_turn: Order) -> None:
        """Recompute the contenders of `principal`. No new one gets ahead of `earliest_turn`."""
        for backlog in self.backlogs.get(principal, {}).values():
            head = backlog[0]
            was_contending, head.contending = head.contending, not self._find_predecessor(head)
            if head.contending and not was_contending:
                head.turn = max(head.order, earliest_turn)

    def list_unblocked(self) -> list[QueueEntry]:
        """Return the contenders that conflict with no holder and with no earlier contender."""
        taken_lanes = {holder.claim.key.worktree for holder in self.holders}
        unblocked = []
        for head in sorted(self.iterate_heads(), key=_get_rank):
            if not head.contending or "" in taken_lanes:
                break
            lane = head.claim.key.worktree
            if lane not in taken_lanes and (lane or not taken_lanes):
                unblocked.append(head)
            taken_lanes.add(lane)
        return unblocked

    def iterate_heads(self) -> Iterator[QueueEntry]:
        return (backlog[0] for lanes in self.backlogs.values() for backlog in lanes.values())

    def is_free_for(self, claim: Claim) -> bool:
        """Return whether no running or waiting operation conflicts with `claim`."""
        return not _find_conflict(claim, (*self.holders, *self.iterate_heads()))

    def find_blocker(self, entry: QueueEntry) -> QueueEntry | None:
        """Return a running or waiting operation that must end before `entry` can start."""
        if holder := _find_conflict(entry.claim, self.holders):
            return holder
        if not entry.contending:
            return self._find_predecessor(entry)
        rank = _get_rank(entry)
        earlier_heads = (head for head in self.iterate_heads() if _get_rank(head) < rank)
        return _find_conflict(entry.claim, earlier_heads)

    def count_ahead(self, entry: QueueEntry) -> int:
        """Return how many waiting operations of its lane start before `entry`, if none arrives."""
        lane = entry.claim.key.worktree
        own_backlog = self.backlogs[entry.principal][lane]
        index, own_rank = find_index(own_backlog, entry), _get_rank(own_backlog[0])
        return sum(
            min(len(backlog), index + (_get_rank(backlog[0]) < own_rank))
            for lanes in self.backlogs.values()
            if (backlog := lanes.get(lane))
        )

    def _find_predecessor(self, entry: QueueEntry) -> QueueEntry | None:
        """Return a running or older operation of the same principal that conflicts with `entry`."""
        own_holders = (holder for holder in self.holders if holder.principal == entry.principal)
        heads = (backlog[0] for backlog in self.backlogs[entry.principal].values())
        return _find_conflict(entry.claim, own_holders) or _find_conflict(
            entry.claim, (head for head in heads if head.order < entry.order)
        )
