"""The HTTP routes that the dashboard uses."""

import signal

import pytest

from tests.gateway.dashboard.viewers import Gate, create_token
from tests.harness.waiting import wait_until

OVERVIEW = "/dashboard/overview"
# Longer than a test waits for any response, so a long-poll that is not notified fails its test.
HOUR_MS = 3_600_000
LONG_BUDGET_FLAGS = ("--request-budget-ms", HOUR_MS)


@pytest.fixture(scope="module")
def up(module_harness):
    return module_harness.start_up(*LONG_BUDGET_FLAGS)


def send_overview_poll(api, overview):
    return api.send("GET", f"{OVERVIEW}?after={overview['version']}&waitMs={HOUR_MS}")


def wait_for_overview(api, condition):
    overview = api.get(OVERVIEW).expect_json()
    while not condition(overview):
        overview = send_overview_poll(api, overview).read_response().expect_json()
    return overview


def test_the_files_need_no_token_and_carry_a_strict_policy(up):
    anonymous = up.api.with_changes(url=up.url.removesuffix("/v1"), token=None)
    for path in ("/", "/dashboard/main.js", "/dashboard/icon.svg"):
        response = anonymous.get(path)
        assert response.status == 200
        policy = response.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
    for path in ("/dashboard/missing.js", "/dashboard/..%2Fviews.py", "/dashboard/%00"):
        assert anonymous.get(path).code == "UNKNOWN_RESOURCE"
    assert anonymous.get(f"/v1{OVERVIEW}").code == "UNAUTHENTICATED"


def test_output_and_plain_reads_do_not_change_the_overview(up):
    printing = up.api.start("while echo more; do sleep 0.02; done")
    up.api.wait_for_output(printing, "more")
    overview = up.api.get(OVERVIEW).expect_json()
    up.api.call_tool("read_file", path="README.md").expect_json()
    next_overview = up.api.get(OVERVIEW, after=overview["version"], waitMs=300).expect_json()
    assert next_overview["version"] == overview["version"]
    up.api.cancel(printing)
    assert (
        wait_for_overview(up.api, lambda latest: not latest["unfinished"])["recent"][0]["state"]
        == "cancelled"
    )


def test_a_long_queue_is_counted_but_not_all_sent(up):
    gate = Gate(up.root)
    up.api.wait_for_state(up.api.start(gate.wait_command), "running")
    queued = [up.api.start("true " + "#" * 1000) for _ in range(14)]
    overview = up.api.get(OVERVIEW).expect_json()
    gate.open()
    assert overview["workers"][0]["workspaces"][0]["queued"] == 14
    assert [entry["operationId"] for entry in overview["unfinished"][1:]] == queued[:12]
    assert len(overview["unfinished"][1]["summary"]) == 200
    up.api.wait_until_finished(queued[-1])


def test_another_principal_sees_no_operations_and_revocation_ends_its_long_poll(module_harness, up):
    guest = up.api.with_changes(token=create_token(module_harness, up))
    private = up.api.call_command("echo private").id
    overview = guest.get(OVERVIEW).expect_json()
    assert (overview["role"], overview["unfinished"], overview["recent"]) == ("user", [], [])
    assert guest.get(f"/dashboard/transcripts/{private}").code == "UNKNOWN_RESOURCE"
    assert up.admin.get(f"/dashboard/transcripts/{private}").code == "FORBIDDEN"
    assert guest.list_operations(search="private") == []

    pending_poll = send_overview_poll(guest, overview)
    assert module_harness.run_cli("token", "revoke", guest.token, state=up.state).returncode == 0
    up.api.run("true")
    assert pending_poll.read_response().code == "UNAUTHENTICATED"


def test_a_transcript_that_skips_ahead_starts_on_a_whole_character(up):
    printed = up.api.call_command("yes € | tr -d '\\n' | head -c 300000").id
    page = up.api.get(f"/dashboard/transcripts/{printed}").expect_json()
    assert page["passages"] == [{"stream": "stdout", "text": "€" * (256 * 1024 // 3)}]
    assert (page["skippedBytes"], page["cursor"]) == (300000 - 256 * 1024, 300000)


def test_a_search_takes_wildcards_literally(up):
    for path in ("100%_done!", "100 percent done!"):
        up.api.call_tool("write_file", path=path, content="").expect_json()
    assert [entry["summary"] for entry in up.api.list_operations(search="0%_DONE!")] == [
        "100%_done!"
    ]
    assert up.api.get("/workspace-tools/operations", search="\0").code == "BAD_REQUEST"


def test_a_replica_reports_changes_from_another_and_responds_during_a_drain(postgres_url, harness):
    flags = ("--database-url", postgres_url, "--offline-after-ms", 500, *LONG_BUDGET_FLAGS)
    owning_gateway, other_gateway = harness.start_gateway(*flags), harness.start_gateway(*flags)
    first_worker_poll = send_overview_poll(
        other_gateway.admin, other_gateway.admin.get(OVERVIEW).expect_json()
    )
    worker = harness.start_worker(harness.pair(owning_gateway))
    assert [
        entry["id"] for entry in first_worker_poll.read_response().expect_json()["workers"]
    ] == ["local"]

    wait_until(lambda: any(entry["connected"] for entry in other_gateway.api.list_workspaces()))
    first, second = owning_gateway.api.start("sleep 100"), owning_gateway.api.start("sleep 100")
    overview = wait_for_overview(
        other_gateway.api, lambda latest: latest["unfinished"][0]["state"] == "running"
    )
    assert (overview["unfinished"][1]["operationId"], overview["unfinished"][1]["blockedBy"]) == (
        second,
        first,
    )
    assert owning_gateway.api.get(OVERVIEW).expect_json()["version"] == overview["version"]

    owning_gateway.api.cancel(second)
    worker.kill()
    overview = wait_for_overview(
        other_gateway.api, lambda latest: not latest["workers"][0]["online"]
    )
    pending_poll = send_overview_poll(other_gateway.api, overview)
    other_gateway.api.get(OVERVIEW).expect_json()  # by now the long-poll has been accepted
    other_gateway.signal(signal.SIGTERM)
    assert pending_poll.read_response().status == 200
    assert other_gateway.wait() == 0
