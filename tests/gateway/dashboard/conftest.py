import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness.waiting import WAIT_TIMEOUT

expect.set_options(timeout=WAIT_TIMEOUT * 1000)


# Not for the session: Playwright keeps an event loop running, under which async tests cannot.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not installed; scripts/test installs it"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails the test on an uncaught error, or on anything that the security policy blocked."""
    context = browser.new_context(viewport={"width": 1440, "height": 900}, reduced_motion="reduce")
    page = context.new_page()
    context.set_default_timeout(WAIT_TIMEOUT * 1000)
    errors = []
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    context.close()
    # The browser also reports each rejected request, which some tests cause on purpose.
    assert [text for text in errors if not text.startswith("Failed to load resource")] == []
