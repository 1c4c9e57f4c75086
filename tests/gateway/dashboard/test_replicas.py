"""The dashboard in Chromium, under a path prefix on a proxy in front of two replicas."""

import re
import signal
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.gateway.dashboard.test_browser import locate_row, open_panel, sign_in
from tests.gateway.dashboard.viewers import Gate
from tests.harness import nginx
from tests.harness.daemons import OWNER_TOKEN
from tests.harness.postgres import run_psql
from tests.harness.waiting import wait_until

HEAD_BYTES, TAIL_BYTES = 100_000, 300_000


@pytest.fixture(scope="module")
def cluster(module_harness, postgres_server):
    postgres_server.start()
    database_url = postgres_server.create_database()
    flags = (
        *("--database-url", database_url, "--offline-after-ms", 2000),
        *("--output-head-bytes", HEAD_BYTES, "--output-tail-bytes", TAIL_BYTES),
        *("--max-total-output-bytes", 1_000_000),
    )
    gateways = [module_harness.start_gateway(*flags) for _ in range(2)]
    prefixed_config = nginx.CONFIG.replace("location /", "location /tools/bridge/")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nginx, "CONFIG", prefixed_config.replace("//gateways;", "//gateways/;"))
        ports = [gateway.port for gateway in gateways]
        proxy = nginx.Nginx(module_harness.make_unique_path("nginx"), ports)
    module_harness.register_cleanup(proxy)
    return SimpleNamespace(
        url=proxy.url.replace("/v1", "/tools/bridge/v1"),
        database_url=database_url,
        gateways=gateways,
        worker=module_harness.start_worker(module_harness.pair(gateways[0])),
    )


@pytest.fixture
def api(cluster):
    api = cluster.gateways[0].api
    yield api
    for operation in api.list_operations(state="queued,running"):
        api.cancel(operation["operationId"])
    wait_until(lambda: not api.list_operations(state="queued,running"))


def start_running(api, command):
    operation_id = api.start(command)
    api.wait_for_state(operation_id, "running")
    return operation_id


def cancel_open_operation(page):
    page.get_by_role("button", name="Cancel", exact=True).click()
    page.get_by_role("button", name="Cancel it").click()


def test_one_filter_lists_what_went_wrong_and_survives_a_reload(module_harness, cluster, api, page):
    api.run("true # Überblick")
    api.run("exit 1 # Überblick")
    api.run("sleep 100 # Überblick", timeoutMs=100)
    api.call_tool("edit_file", path="Überblick.md", oldText="a", newText="b")
    expected_ids = [entry["operationId"] for entry in api.list_operations(limit=3)]
    environment = {"WORKBRIDGE_URL": cluster.url, "WORKBRIDGE_TOKEN": OWNER_TOKEN}
    listing = module_harness.run_cli("ops", "--unsuccessful", "-q", "-n", "3", env=environment)
    assert listing.stdout.split() == expected_ids

    page.set_viewport_size({"width": 1440, "height": 500})
    sign_in(page, cluster.url)
    page.get_by_role("button", name="went wrong").click()
    page.get_by_label("Workspace", exact=True).select_option("repo")
    page.get_by_role("searchbox").fill("überblick")
    results = page.locator("#history .status")
    expect(results).to_have_text([re.compile("."), "timed out", "exit 1"])
    locate_row(page, expected_ids[0], "#history").click()
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#detail")).to_be_hidden()
    scroll_offset = page.evaluate("scrollY")
    assert scroll_offset > 0

    page.reload()
    expect(results).to_have_count(3)
    expect(page.get_by_label("Workspace", exact=True)).to_have_value("repo")
    assert page.evaluate("scrollY") == pytest.approx(scroll_offset, abs=2)


def test_missing_output_is_marked_in_the_page_and_in_the_saved_file(cluster, api, page):
    command = "head -c 1000000 /dev/zero | tr '\\0' x"
    operation_id = api.call_command(command).id
    sign_in(page, cluster.url)
    open_panel(page, operation_id)
    note = page.locator(".omission")
    expect(note).to_contain_text("600.0 kB in the middle of this output (1.0 MB) is not kept")
    with page.expect_download() as download:
        page.get_by_role("button", name="Save stdout").click()
    head, marker, tail = download.value.path().read_text().split("\n")
    assert (len(head), len(tail)) == (HEAD_BYTES, TAIL_BYTES)
    assert marker == "[workbridge: 600000 bytes of stdout and stderr are not kept here]"

    wait_until(lambda: api.run(command) and not api.get_output(operation_id))
    page.get_by_role("button", name="Save stdout").click()
    expect(note).to_have_text("This output (1.0 MB) is no longer kept.")
    page.reload()
    expect(note).to_have_text("This output (1.0 MB) is no longer kept.")
    expect(page.get_by_role("button", name="Save stdout")).to_have_count(0)


def test_every_queued_operation_can_be_opened_and_shows_its_current_position(cluster, api, page):
    start_running(api, "sleep 100 # first")
    queued_ids = [api.start(f"sleep 100 # queued {index}") for index in range(16)]
    sign_in(page, cluster.url)
    page.get_by_role("button", name="4 more").click()
    locate_row(page, queued_ids[14], "#history").click()
    panel = page.locator("#operation-info")
    expect(panel).to_contain_text("position 15, behind sleep 100 # first")

    # `c` applies to the focused row, not to the open operation.
    page.locator(".workspace a.row").nth(1).focus()
    page.keyboard.type("kc")
    expect(page.locator("#confirm-summary")).to_have_text("sleep 100 # first")
    page.get_by_role("button", name="Cancel it").click()
    expect(panel).to_contain_text("position 14, behind sleep 100 # queued 0")


def test_the_timeline_says_when_it_omits_operations(cluster, api, page):
    start_running(api, "sleep 100")
    for _ in range(61 - len(api.list_operations(state="completed,failed,cancelled", limit=61))):
        api.cancel(api.start("true"))
    sign_in(page, cluster.url)
    page.get_by_label("Time shown").select_option("Last hour")
    expect(page.locator("#timeline")).to_contain_text("Limited to the last 60 finished operations")


def test_cancel_gets_a_connection_while_three_windows_watch_an_operation(cluster, api, page):
    operation_id = start_running(api, "sleep 100")
    windows = [page, page.context.new_page(), page.context.new_page()]
    for window in windows:
        sign_in(window, cluster.url)
        open_panel(window, operation_id)
    cancel_open_operation(page)
    expect(page.locator("#confirm")).to_be_hidden()
    for window in windows:
        expect(window.locator("#operation-info .status")).to_have_text("cancelled")


def test_cancel_responds_during_endless_output(cluster, api, page):
    sign_in(page, cluster.url)
    output = open_panel(page, api.start("while :; do yes | head -c 300000; sleep 0.1; done"))
    expect(output).to_have_class("trimmed")
    cancel_open_operation(page)
    expect(page.locator("#operation-info .status")).to_have_text("cancelled")


def test_an_outage_cancels_nothing_and_a_late_result_replaces_an_unknown_outcome(
    cluster, api, page
):
    gate = Gate(cluster.worker.root)
    operation_id = api.start(f"echo before; {gate.wait_command}; echo after")
    sign_in(page, cluster.url)
    output, state = open_panel(page, operation_id), page.locator("#operation-info .status")
    expect(output).to_have_text("before")

    cluster.worker.signal(signal.SIGSTOP)
    try:
        for gateway in cluster.gateways:
            gateway.stop()
        expect(page.get_by_role("status")).to_have_text("reconnecting")
        cancel_open_operation(page)
        expect(page.get_by_role("alert")).to_contain_text("The cancellation is not confirmed.")
        page.keyboard.press("Escape")
        # Makes the worker's report overdue, without a timeout that could expire on the worker.
        backdating = (
            f"UPDATE operations SET started_at = started_at - 300 WHERE id = '{operation_id}'"
        )
        run_psql(cluster.database_url, backdating)
        for gateway in cluster.gateways:
            gateway.start()
        expect(page.get_by_role("status")).to_have_text("live")
        expect(state).to_have_text("outcome unknown")
        expect(page.locator("#summary")).to_contain_text("1 disconnected worker")

        badge = locate_row(page, operation_id, "#history").locator(".status")
        page.set_viewport_size({"width": 1280, "height": 800})
        assert badge.evaluate("element => element.scrollWidth <= element.clientWidth")
        page.set_viewport_size({"width": 360, "height": 740})
        assert badge.evaluate("element => element.scrollWidth <= element.clientWidth")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.get_by_role("button", name="Save stdout").bounding_box()["height"] >= 44
        gate.open()
    finally:
        cluster.worker.signal(signal.SIGCONT)
    expect(state).to_have_text("ok")
    expect(output.locator("div")).to_have_text(["before", "after"])
