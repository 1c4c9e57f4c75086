import time
from itertools import pairwise

from tests.harness.records import build_operation
from workbridge.gateway.operations.audit import AuditLog, build_operation_row
from workbridge.gateway.settings import AuditSettings
from workbridge.gateway.store.audit import MAX_PAGE_BYTES, get_id_prefix

DAY_SECONDS = 86400


def build_row(age, command=""):
    details = b'{"command":"%s"}' % command.encode()
    return build_operation_row(build_operation(created_at=time.time() - age, audit_details=details))


async def read_pages(store, limit=1000):
    pages, cursor = [], ""
    while cursor is not None:
        page = await store.audit.read_page([], cursor, None, limit, with_details=True)
        pages.append(page.entries)
        cursor = page.next_cursor
    return pages


async def test_pages_hold_each_entry_once_in_order_and_are_bounded_in_bytes(store):
    rows = [build_row(100 - index, str(index)) for index in range(75)]
    await store.audit.append_rows(rows[:10])
    await store.audit.append_rows(rows)
    pages = await read_pages(store, limit=25)
    commands = [entry.details.command for page in pages for entry in page]
    assert (len(pages), commands) == (3, [str(index) for index in range(75)])
    await store.audit.append_rows([build_row(age, "x" * MAX_PAGE_BYTES) for age in (1, 2)])
    assert [len(page) for page in await read_pages(store)] == [76, 1]


async def test_an_entry_is_within_since_its_own_time_and_outside_until_it(store):
    times = [1_800_000_000 + index + index / 10 * 1e-6 for index in range(10)]
    await store.audit.append_rows(
        [build_operation_row(build_operation(created_at=created_at)) for created_at in times]
    )
    (entries,) = await read_pages(store)
    for entry, next_entry in pairwise(entries):
        since_id, until = get_id_prefix(entry.time.timestamp()), next_entry.time.timestamp()
        page = await store.audit.read_page([], since_id, until, 10, with_details=True)
        assert page.entries == [entry]


async def test_the_oldest_entries_are_deleted_by_age_and_by_size(store):
    rows = [build_row(days * DAY_SECONDS, str(days)) for days in (91, 89, 3, 2, 1)]
    await store.audit.append_rows(rows)
    for settings, expected in (
        (AuditSettings(), ["89", "3", "2", "1"]),
        (AuditSettings(max_audit_bytes=rows[-1].size + rows[-2].size), ["2", "1"]),
    ):
        await AuditLog(settings, store).delete_expired()
        (page,) = await read_pages(store)
        assert [entry.details.command for entry in page] == expected


async def test_a_result_that_arrives_after_an_unknown_outcome_adds_an_entry(store):
    operation = build_operation(status="lost", ending="OUTCOME_UNKNOWN", finished_at=time.time())
    await store.operations.insert(operation)
    audit_log = AuditLog(AuditSettings(), store)
    await audit_log.flush()
    await store.operations.update(operation, {"status": "completed", "ending": "ok"})
    await audit_log.flush()
    await audit_log.flush()
    (page,) = await read_pages(store)
    assert [entry.ending for entry in page] == ["OUTCOME_UNKNOWN", "ok"]
