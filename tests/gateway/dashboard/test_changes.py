"""An operation's changes and its Undo button, in Chromium."""

from playwright.sync_api import expect

from tests.gateway.dashboard.test_browser import MARKUP, locate_row, open_panel, sign_in


def test_a_viewer_reads_a_diff_and_undoes_it_once_the_conflict_is_gone(up, page):
    readme = up.root / "README.md"
    command = f"echo '{MARKUP}' > README.md; echo 1 > 'ü b.txt'; printf '\\0' > data"
    operation_id = up.api.call_command(command).id
    sign_in(page, up.url)
    expect(locate_row(page, operation_id, "#history")).to_contain_text("+2")
    open_panel(page, operation_id)
    changes = page.get_by_role("region", name="Changes")
    expect(changes.locator("summary code")).to_have_text(["README.md", "data", "ü b.txt"])
    expect(changes.locator(".line.removed > :last-child")).to_have_text(["-# repo"])
    expect(changes.locator(".line.added > :last-child")).to_have_text([f"+{MARKUP}", "+1"])

    def confirm_undo():
        changes.get_by_role("button", name="Undo").click()
        page.get_by_role("button", name="Undo it").click()

    readme.write_text("by the owner\n")
    confirm_undo()
    expect(changes).to_contain_text("conflicts with later changes to README.md")
    readme.write_text(f"{MARKUP}\n")
    confirm_undo()
    expect(changes).to_contain_text("Undone. 3 files restored.")
    assert (readme.read_text(), (up.root / "data").exists()) == ("# repo\n", False)

    open_panel(page, up.api.call_command("true").id)
    expect(changes).to_be_hidden()
