from playwright.sync_api import expect

from tests.support.browser import chromium_page
from tests.support.deployments import TOKEN


def test_an_admin_finds_stops_and_aborts_runs(server):
    api = server.api
    api.wait(api.submit(name="browsed-done"))
    to_stop, to_abort = (
        api.wait(api.submit("echo '<b>begun</b>'", "sleep 600", name=name), "running")
        for name in ("browsed-stop", "browsed-abort")
    )
    api.wait_for_output(to_abort, b"begun")

    with chromium_page(server.url) as page:
        names = page.locator("#result_list .field-name")
        page.goto("/")
        page.get_by_label("Name").fill("admin")
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button", name="Log in").click()
        expect(page.locator("#header")).to_have_css("display", "flex")  # The style sheets have loaded.

        page.locator(".model-run").get_by_role("link", name="Runs").click()
        page.locator("#searchbar").fill("browsed")
        page.get_by_role("button", name="Search").click()
        expect(names).to_have_text(["browsed-abort", "browsed-stop", "browsed-done"])
        page.locator("#changelist-filter").get_by_role("link", name="running").click()
        expect(names).to_have_text(["browsed-abort", "browsed-stop"])

        page.get_by_role("row", name="browsed-stop").get_by_role("checkbox").check()
        page.get_by_label("Action:").select_option("Stop")
        page.get_by_role("button", name="Go").click()
        expect(page.get_by_text("Stopping 1 run.")).to_be_visible()
        assert api.wait(to_stop)["termination_reason"] == "stopped_by_user"

        page.get_by_role("link", name="browsed-abort").click()
        page.get_by_role("button", name="Abort").click()
        expect(page.get_by_text("Aborting 1 run.")).to_be_visible()
        assert api.wait(to_abort)["termination_reason"] == "aborted_by_user"

        page.reload()
        expect(page.get_by_role("button", name="Abort")).to_have_count(0)
        events = page.get_by_role("region", name="Events")
        expect(events.get_by_role("row", name="Run status changed: running -> terminating")).to_contain_text(
            "admin"
        )
        page.get_by_role("region", name="Jobs").get_by_role("link", name="browsed-abort").click()
        expect(page.get_by_role("region", name="Latest output")).to_contain_text("<b>begun</b>")

        page.locator("#nav-sidebar").get_by_role("link", name="Events").click()
        page.locator("#searchbar").fill("browsed-stop stopped_by_user")
        page.get_by_role("button", name="Search").click()
        expect(page.locator("#result_list")).to_contain_text("running -> terminating (stopped_by_user)")
