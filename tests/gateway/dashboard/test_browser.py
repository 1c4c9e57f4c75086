"""The dashboard in Chromium, against a real gateway and worker."""

import re
import shlex
import socket

import pytest
from playwright.sync_api import expect

from tests.gateway.dashboard.viewers import Gate, create_token
from tests.harness.daemons import ADMIN_TOKEN, OWNER_TOKEN

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> &amp;"


@pytest.fixture(autouse=True)
def cancel_unfinished_operations(up):
    yield
    for operation in up.api.list_operations(state="queued,running"):
        up.api.cancel(operation["operationId"])
        up.api.wait_until_finished(operation["operationId"])


def sign_in(page, url, token=OWNER_TOKEN):
    page.goto(f"{url.removesuffix('v1')}#token={token}")
    expect(page.get_by_role("status")).to_have_text("live")


def locate_row(page, operation_id, within=".workspace"):
    return page.locator(f"{within} a[href$={operation_id}]")


def open_panel(page, operation_id):
    page.evaluate("id => { location.hash = `operation=${id}` }", operation_id)
    expect(page.locator("#operation-info")).to_contain_text(operation_id)
    return page.get_by_role("log")


def test_a_429_does_not_sign_the_viewer_out(up, page):
    rejection = {"code": "WORKER_QUEUE_FULL", "error": "rate_limited"}
    page.route(
        "**/dashboard/overview*", lambda route: route.fulfill(status=429, json=rejection), times=1
    )
    sign_in(page, up.url)


def test_a_viewer_sees_a_queued_command_start_watches_its_output_and_cancels_it(up, page):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    sign_in(page, up.url)
    assert page.url == up.url.removesuffix("v1")

    blocking_gate, output_gate = Gate(up.root), Gate(up.root)
    up.api.wait_for_state(up.api.start(blocking_gate.wait_command), "running")
    command = f"echo {shlex.quote(MARKUP)}; {output_gate.wait_command}; echo later; sleep 100"
    watched = up.api.start(command)
    expect(locate_row(page, watched)).to_contain_text(f"behind {blocking_gate.wait_command}")
    expect(page.get_by_role("meter", name="Slots")).to_have_attribute("aria-valuenow", "1")
    locate_row(page, watched).click()
    state, output = page.locator("#operation-info .status"), page.get_by_role("log")
    expect(state).to_have_text("queued #1")

    blocking_gate.open()
    expect(state).to_have_text("running")
    expect(output).to_have_text(MARKUP)
    expect(page.locator("#operation-info .command")).to_have_text(command)
    expect(
        locate_row(page, watched, "#timeline").locator(".bar.waited, .bar.running")
    ).to_have_count(2)
    output_gate.open()
    expect(output.locator("div")).to_have_text([MARKUP, "later"])

    page.get_by_role("button", name="Cancel", exact=True).click()
    page.get_by_role("button", name="Cancel it").click()
    expect(state).to_have_text("cancelled")
    expect(locate_row(page, watched, "#history")).to_contain_text(MARKUP)
    assert up.api.get_operation(watched)["state"] == "cancelled"
    assert page.locator("#board img, #board b").count() == 0
    assert all(url.startswith(up.url[:-2]) and OWNER_TOKEN not in url for url in requested_urls), (
        requested_urls
    )


def test_signing_in_moving_and_cancelling_need_only_the_keyboard(up, page):
    running = up.api.start("sleep 100")
    queued = up.api.start("echo never")
    up.api.wait_for_state(running, "running")
    page.goto(up.url.removesuffix("v1"))
    for token, expected_message in (("wrong", "wrong or was revoked"), ("wröng…", "only ASCII")):
        page.keyboard.insert_text(token)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(expected_message)
    page.keyboard.insert_text(f" {OWNER_TOKEN} ")
    page.keyboard.press("Enter")
    expect(locate_row(page, queued)).to_be_visible()

    page.keyboard.type("jj")
    # The focus stays where it is while the page changes around it.
    expect(locate_row(page, up.api.start("true"))).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator("#operation-info")).to_contain_text(queued)
    page.keyboard.press("Escape")
    expect(locate_row(page, queued)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#operation-info")).to_contain_text(queued)
    for key in ("c", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#operation-info")).to_contain_text("Nothing ran.")
    assert up.api.get_operation(running)["state"] == "running"


def test_output_keeps_its_order_and_colours_and_drops_other_control_sequences(up, page):
    sign_in(page, up.url)
    gates = [Gate(up.root) for _ in range(2)]
    printing = up.api.start(
        rf"printf '10%%\r99%%\r\n\e]0;title\a\e[2K\e[1;3'; {gates[0].wait_command}; "
        rf"printf '1mred\e[0m \e[38;2;1;31;0mrgb\n' ; {gates[1].wait_command}; "
        f"echo é >&2 # {chr(0x202E)}"
    )
    output = open_panel(page, printing)
    for gate, lines in zip(gates, (["99%"], ["99%", "red rgb"]), strict=True):
        expect(output.locator("div")).to_have_text(lines)
        gate.open()
    expect(output.locator("div")).to_have_text(["99%", "red rgb", "é"])
    expect(output.locator(".ansi-1")).to_have_text(["red"])
    expect(output.locator(".stderr")).to_have_text(["é"])
    expect(page.locator("#operation-info .command")).to_contain_text(r"# \u{202e}")


def test_large_output_shows_its_tail_and_can_be_saved_in_full(up, page):
    operation_id = up.api.call_command("seq 200000").id
    sign_in(page, up.url)
    output = open_panel(page, operation_id)
    expect(output.locator("div").last).to_have_text("200000")
    expect(output.locator("div").last).to_be_in_viewport()
    expect(output).to_have_class("trimmed")
    assert output.locator("div").count() <= 2000
    with page.expect_download() as download:
        page.get_by_role("button", name="Save stdout").click()
    assert download.value.path().read_text().split() == [str(n) for n in range(1, 200001)]


def test_history_is_filtered_and_paged(up, page):
    for number in range(21):
        up.api.call_tool("write_file", path=f"note-{number}", content="").expect_json()
    up.api.run("echo note-7")
    sign_in(page, up.url)
    summaries = page.locator("#history .summary")
    page.keyboard.press("/")
    page.keyboard.insert_text("NOTE-")
    page.get_by_role("button", name="Older").click()
    expect(summaries).to_have_text(["write_file note-1", "write_file note-0"])
    page.get_by_role("searchbox").fill("note-7")
    expect(summaries).to_have_text(["echo note-7", "write_file note-7"])
    page.get_by_label("Tool").select_option("write_file")
    expect(summaries).to_have_text(["write_file note-7"])
    page.get_by_label("Result").select_option("unsuccessful")
    expect(page.locator("#history")).to_have_text("No operation matches.")


def test_each_role_sees_only_its_data_and_signing_out_clears_the_page(module_harness, up, page):
    guest = up.api.with_changes(token=create_token(module_harness, up, "--user", "dave"))
    private = up.api.start("sleep 100 # private")
    own = guest.start("echo mine")
    sign_in(page, up.url)
    expect(locate_row(page, own)).to_contain_text("dave")
    open_panel(page, private)

    sign_in(page, up.url, guest.token)
    expect(locate_row(page, own)).to_contain_text("behind someone else's work")
    assert "private" not in page.content()
    sign_in(page, up.url, ADMIN_TOKEN)
    expect(page.locator("#role")).to_contain_text("Admin")
    expect(page.locator(".workspace")).to_contain_text("1 running, 1 queued")
    expect(page.locator(".workspace")).to_contain_text(re.compile("dave: 1 queued .+, behind "))
    expect(page.locator(".machine")).to_contain_text(socket.gethostname())
    assert not re.search("private|echo mine", page.content())

    page.get_by_role("button", name="Sign out").click()
    assert "Workspace repo" not in page.content()
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


def test_the_theme_follows_the_system_until_one_is_chosen(up, page):
    dark, light = "rgb(14, 17, 22)", "rgb(245, 246, 248)"
    page.goto(up.url.removesuffix("v1"))
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_the_log_and_the_form_name_the_sign_in_command_and_its_link_can_be_pasted(
    module_harness, up, page
):
    assert "(to sign in: workbridge dashboard)" in up.log
    page.goto(up.url.removesuffix("v1"))
    expect(page.locator("#sign-in")).to_contain_text("workbridge dashboard")
    page.get_by_label("Token").fill(module_harness.run_cli("dashboard", state=up.state).stdout)
    page.get_by_role("button", name="Sign in").click()
    expect(page.locator("#summary")).to_contain_text("no approval requests")
