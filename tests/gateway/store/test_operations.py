"""The `operations` table, on SQLite and PostgreSQL."""

import asyncio
import time

import msgspec

from tests.harness.records import PUBLIC_KEY, build_operation, insert_operation
from workbridge.gateway.dispatch.transitions import build_cancel_update

DISPATCH = {"status": "dispatched", "attempt": 1}


async def test_a_stored_operation_is_returned_unchanged_except_for_its_work(store):
    operation = await insert_operation(
        store, durable=True, bound_gateway_id="gw_1", idempotency_key="k"
    )
    expected = msgspec.structs.replace(operation, work=None)
    assert await store.operations.get(operation.id) == expected
    assert await store.operations.get_by_key("ada", "k") == expected
    assert await store.operations.get_by_key("bob", "k") is None


async def test_concurrent_inserts_with_one_key_succeed_once_per_principal(store):
    principals = ("ada", "bob") * 10
    operations = [build_operation(idempotency_key="k", principal=name) for name in principals]
    results = await asyncio.gather(*map(store.operations.insert, operations))
    accepted = [name for name, inserted in zip(principals, results, strict=True) if inserted]
    assert sorted(accepted) == ["ada", "bob"]


async def test_exactly_one_of_a_concurrent_dispatch_and_cancel_succeeds(store):
    for _ in range(20):
        operation = await insert_operation(store)
        dispatched, cancelled = await asyncio.gather(
            store.operations.update(operation, DISPATCH),
            store.operations.update(operation, build_cancel_update(time.time())),
        )
        assert (dispatched is None) != (cancelled is None)
        row = await store.operations.get(operation.id)
        assert row.status == ("dispatched" if dispatched else "cancelled")


async def test_a_dispatch_returns_the_work_and_fails_for_a_stale_record(store):
    operation = await insert_operation(store)
    assert await store.operations.update(operation, DISPATCH) == (b"\0\xffwork",)
    row = await store.operations.get(operation.id)
    assert await store.operations.update(row, {"status": "queued"})
    assert await store.operations.update(operation, DISPATCH) is None


async def test_a_dispatch_fails_once_a_cancellation_is_requested(store):
    operation = await insert_operation(store)
    assert (await store.operations.request_cancel(operation.id)).cancel_requested
    assert await store.operations.update(operation, DISPATCH) is None


async def test_a_lost_operation_can_be_cancelled_but_a_completed_one_cannot(store):
    lost = await insert_operation(store, status="lost", finished_at=1.0)
    completed = await insert_operation(store, status="completed", finished_at=1.0)
    assert await store.operations.request_cancel(lost.id)
    assert await store.operations.request_cancel(completed.id) is None


async def test_writes_with_an_outdated_epoch_fail(store):
    await store.workers.enrol_worker("laptop", PUBLIC_KEY, None)
    previous = await store.workers.claim_worker("laptop", 0, "gw_1")
    current = await store.workers.claim_worker("laptop", previous.epoch, "gw_2")
    operation = await insert_operation(store)
    assert await store.operations.update(operation, DISPATCH, previous.epoch) is None
    assert not await store.workers.save_worker(previous)
    assert await store.operations.update(operation, DISPATCH, current.epoch)
    assert await store.workers.save_worker(current)


async def test_only_unfinished_operations_bound_to_dead_gateways_are_orphans(store):
    await store.workers.record_heartbeat("gw_alive")
    orphan = await insert_operation(store, bound_gateway_id="gw_dead")
    await insert_operation(store, bound_gateway_id="gw_alive")
    await insert_operation(store, bound_gateway_id="gw_dead", status="completed", finished_at=1.0)
    unbound = await insert_operation(store, bound_gateway_id="gw_dead")
    await store.operations.clear_bound_gateway(unbound.id)
    assert await store.operations.list_orphan_ids() == [orphan.id]


async def test_the_queue_is_counted_for_the_worker_and_for_the_principal(store):
    first = await insert_operation(store, created_at=1.0)
    second = await insert_operation(store, created_at=2.0, principal="bob")
    third = await insert_operation(store, created_at=3.0, status="running")
    await insert_operation(store, worker_id="desktop")
    await insert_operation(store, status="failed", finished_at=1.0)
    assert await store.operations.count_queued("laptop", "ada") == (2, 1)
    unfinished = await store.operations.list_unfinished("laptop")
    assert [row.id for row in unfinished] == [first.id, second.id, third.id]


async def test_an_operation_that_may_be_suspended_counts_as_queued(store):
    await insert_operation(store, status="dispatched", instance="conversation")
    await insert_operation(store, status="running", instance="conversation")
    await insert_operation(store, status="dispatched")
    assert await store.operations.count_queued("laptop", "ada") == (1, 1)


async def test_pages_are_newest_first_without_gaps_or_duplicates(store):
    ids = [(await insert_operation(store, created_at=float(second))).id for second in range(7)]
    await insert_operation(store, principal="bob")
    await insert_operation(store, status="running")
    listed_ids = []
    while page := await store.operations.list_page(
        {"principal": "ada"}, ["queued"], listed_ids[-1] if listed_ids else None, 3
    ):
        listed_ids += [row.id for row in page]
    assert listed_ids == ids[::-1]


async def test_retention_starts_at_the_finish_time_and_excludes_unfinished_operations(store):
    now = time.time()
    expired = await insert_operation(
        store, created_at=now - 90, status="completed", finished_at=now - 80
    )
    await insert_operation(store, created_at=now - 90, status="completed", finished_at=now - 5)
    await insert_operation(store, created_at=now - 90, status="running")
    assert await store.operations.list_ids_finished_before(now - 60, 10) == []
    await store.operations.mark_audited(await store.operations.list_unaudited(10))
    assert await store.operations.list_ids_finished_before(now - 60, 10) == [expired.id]
    await store.operations.delete(expired.id)
    assert await store.operations.get(expired.id) is None
