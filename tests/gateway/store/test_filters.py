"""The filters of an operation listing, on SQLite and PostgreSQL."""

from tests.harness.records import insert_operation


async def list_summaries(store, containing="", **flags):
    rows = await store.operations.list_page({"principal": "ada"}, [], None, 50, containing, **flags)
    return {row.summary for row in rows}


async def test_a_search_ignores_case_in_every_script(store):
    expected_by_text = {
        "überblick": {"Überblick.md", "überBLICK"},
        "ÜBERBLICK": {"Überblick.md", "überBLICK"},
        "привет_": {"ПРИВЕТ_1"},
        "οδος": {"ΟΔΟΣ"},
        "straße": {"STRAẞE"},
        "İzmir": {"İZMIR"},
        "日本": {"日本語"},
    }
    for summary in set().union(*expected_by_text.values(), {"uberblick", "привет 1"}):
        await insert_operation(store, principal="ada", summary=summary)
    assert {
        text: await list_summaries(store, text) for text in expected_by_text
    } == expected_by_text


async def test_unsuccessful_selects_every_ending_but_ok_and_a_cancellation(store):
    unsuccessful = {
        "exit 1": "completed",
        "timed out": "completed",
        "SIGSEGV": "completed",
        "WORKSPACE_QUEUE_TIMEOUT": "failed",
        "OUTCOME_UNKNOWN": "lost",
    }
    others = {"ok": "completed", "CANCELLED": "cancelled", None: "running"}
    for ending, status in (unsuccessful | others).items():
        changes = b"{}" if ending in ("ok", "exit 1") else None
        await insert_operation(
            store,
            principal="ada",
            summary=str(ending),
            ending=ending,
            status=status,
            changes=changes,
        )
    assert await list_summaries(store, unsuccessful=True) == set(unsuccessful)
    assert await list_summaries(store, changed=True) == {"ok", "exit 1"}
