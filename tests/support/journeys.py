"""Steps that a person takes in the admin, for tests in Chromium."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.browser import chromium_page
from tests.support.deployments import TOKEN

PATIENCE_MS = 60_000


@contextmanager
def admins_page(server):
    expect.set_options(timeout=PATIENCE_MS)
    with chromium_page(server.url) as page:
        page.set_default_timeout(PATIENCE_MS)
        page.goto("/admin/apply/")
        page.get_by_label("Name").fill("admin")
        page.get_by_label("Token").fill(TOKEN)
        press(page, "Sign in")
        yield page


def press(page, label):
    """A button that leads to another page. Return once that has loaded."""
    with page.expect_navigation():
        page.get_by_role("button", name=label, exact=True).click()


def plan(page, text):
    page.goto("/admin/apply/")
    page.get_by_label("Project").select_option("main")
    page.get_by_label("YAML").fill(text)
    press(page, "Plan")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)
