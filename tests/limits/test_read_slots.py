"""No workspace and no principal can hold every read slot."""

import pytest

from workbridge.gateway.dispatch.live_operations import get_pool_capacities
from workbridge.gateway.dispatch.scheduler import Scheduler
from workbridge.protocol.claims import Claim, IsolationKey, Pool


@pytest.mark.parametrize(
    ("principal_count", "workspace_count", "late_principal"),
    [(1, 1, "user0"), (1, 1, "other"), (30, 1, "user0"), (1, 30, "other")],
)
def test_a_read_starts_behind_a_backlog_of_stuck_reads(
    principal_count, workspace_count, late_principal
):
    scheduler = Scheduler(get_pool_capacities(None))
    for index in range(120):
        claim = Claim(IsolationKey(f"workspace{index % workspace_count}"), Pool.READ)
        scheduler.add(f"stuck{index}", f"user{index % principal_count}", claim, index)
    assert len(list(iter(scheduler.start_next, None))) >= 16
    assert scheduler.get_queue_position("stuck119").blocked_by
    claim = Claim(IsolationKey("healthy"), Pool.READ)
    assert scheduler.can_start_now(late_principal, claim, [])
    scheduler.add("late", late_principal, claim, 120)
    assert scheduler.start_next() == "late"
