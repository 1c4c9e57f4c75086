"""The dashboard's approval requests, in Chromium."""

import shlex

import pytest
from playwright.sync_api import expect

from tests.harness.daemons import OWNER_TOKEN
from tests.worker.control.support import UNSET_PROXY_VARIABLES, Owner
from tests.worker.network.servers import EchoHandler, run_server

MARKUP = "<img src=x onerror=alert(1)>"
HOSTILE_TEXT = f"{MARKUP}\u202e\x1b[2J"


@pytest.fixture(scope="module")
def up(module_harness):
    return module_harness.start_up(env=UNSET_PROXY_VARIABLES)


@pytest.fixture
def owner(module_harness, up):
    return Owner(module_harness, up)


def test_the_owner_allows_a_waiting_connection(up, owner, page):
    section = page.get_by_role("region", name="Approval requests")
    up.api.run("curl -s http://refused.invalid/")
    page.goto(f"{up.url.removesuffix('v1')}#token={OWNER_TOKEN}")
    expect(page.get_by_role("status")).to_have_text("live")
    expect(section).to_be_hidden()

    page.goto(owner.run("dashboard").strip())
    expect(section).to_contain_text("refused.invalid")
    assert "#" not in page.url
    with run_server(EchoHandler, host="127.0.0.2") as server:
        authority = f"127.0.0.2:{server.port}"
        operation_id = up.api.start(f"curl -sf http://{authority}/")
        row = section.locator(".approval", has_text=authority)
        expect(row).to_contain_text("waiting")
        row.get_by_role("button", name="Allow", exact=True).click()
        assert up.api.wait_until_finished(operation_id)["result"]["exitCode"] == 0
    assert authority in owner.settings_file.read_text()
    section.get_by_role("button", name="Deny").click()
    expect(section).to_be_hidden()
    assert 'deny-domain = ["refused.invalid"]' in owner.settings_file.read_text()


def test_an_agents_names_and_diffs_stay_text(up, owner, page):
    (up.root / ".gitignore").write_text("*.pem\n")
    (up.root / f"{MARKUP}.pem").write_text("secret")
    assert up.api.call_tool("read_file", path=f"{MARKUP}.pem").status >= 400
    directory = shlex.quote(f"{HOSTILE_TEXT}/.vscode")
    up.api.run_for_stdout(f"mkdir -p {directory}; echo {directory} > {directory}/tasks.json")

    listing = owner.run("requests", "--no-json")
    assert f"{MARKUP}\\u202e\\x1b[2J/.vscode/tasks.json\n" in listing
    assert f"+{MARKUP}\\u202e\\x1b[2J/.vscode\n" in listing
    assert all(map(str.isprintable, listing.split("\n")))
    page.goto(owner.run("dashboard").strip())
    section = page.get_by_role("region", name="Approval requests")
    expect(section.locator("pre")).to_contain_text(f"+{MARKUP}\\u{{202e}}\\u{{1b}}[2J")
    expect(section.locator("img")).to_have_count(0)

    owner.run("allow", f"./{MARKUP}.pem", cwd=up.root)
    assert up.api.call_tool("read_file", path=f"{MARKUP}.pem").expect_json()["content"] == "secret"
    assert up.api.run_for_stdout("cat ./*.pem") == "secret"
    tasks_file = up.root / HOSTILE_TEXT / ".vscode/tasks.json"
    assert not tasks_file.exists()
    section.locator(".approval", has_text="tasks.json").get_by_role("button", name="Allow").click()
    expect(section).to_be_hidden()
    assert tasks_file.read_text() == f"{HOSTILE_TEXT}/.vscode\n"
