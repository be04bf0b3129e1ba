import pytest
from playwright.sync_api import expect

from tests.support.journeys import admins_page, press, region


@pytest.mark.parametrize(
    "shared_server", [pytest.param("embedded", marks=pytest.mark.xdist_group("embedded"))], indirect=True
)
def test_the_home_keeps_itself_fresh_and_leads_to_usage(server):
    with admins_page(server) as page:
        page.clock.install()
        page.goto("/admin/")
        expect(region(page, "Server")).to_contain_text("Beat")

        def comes_by_itself(part):
            page.clock.fast_forward(15_000)
            expect(part).to_be_visible()

        retry = {"on_events": ["no-capacity"], "duration": "1h"}
        server.api.submit(name="queued-at-home", resources={"cpu": 9999}, retry=retry)
        comes_by_itself(region(page, "Queue").get_by_role("link", name="queued-at-home"))

        page.context.set_offline(True)
        comes_by_itself(page.get_by_text("The server does not answer"))
        page.context.set_offline(False)

        page.get_by_role("link", name="GPU-hours").click()
        page.get_by_label("User", exact=True).check()
        press(page, "Show")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download CSV").click()
        assert download.value.path().read_text().startswith("project,user,gpu_hours,")
