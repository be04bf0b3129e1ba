from playwright.sync_api import expect

from tests.hosts.checks import wait_until_clean
from tests.hosts.marks import patient
from tests.support.journeys import admins_page, press, region

pytestmark = patient

FLEET = """
type: fleet
name: rack
blocks: 2
ssh_config:
  user: {0.user}
  port: {0.port}
  identity_file: ~/.ssh/rack
  hosts: [{0.address}]
"""


def test_a_fleet_is_pasted_and_gains_and_loses_a_host(server, lab, fleet):
    first, second = lab.hosts(2)
    with admins_page(server) as page:
        hosts = region(page, "Map").get_by_role("listitem")
        page.get_by_label("Project").select_option(fleet.api.project)
        page.get_by_label("YAML").fill(FLEET.format(first))
        press(page, "Plan")
        page.get_by_label("Private key ~/.ssh/rack").fill(first.key.private)
        press(page, "Plan")
        press(page, "Apply")
        expect(hosts).to_contain_text(["idle"])

        press(page, "Add hosts")
        page.get_by_label("Hosts").fill(second.address)
        page.get_by_label("Port").fill(str(second.port))
        press(page, "Add hosts")
        expect(hosts).to_contain_text(["idle", "idle"])
        run = fleet.hold(name="holder", instances=["rack-1"])
        expect(hosts.nth(1).get_by_role("link", name="holder")).to_be_visible()

        press(page, "Remove hosts")
        page.get_by_label("rack-1").check()
        press(page, "Remove hosts")
        expect(page.get_by_role("alert")).to_contain_text("Jobs are running on 'rack-1'")
        fleet.release(run, second)
        press(page, "Remove hosts")
        expect(hosts).to_have_count(1)

    assert fleet.get()["spec"]["configuration"]["ssh_config"]["hosts"] == [first.address]
    wait_until_clean(second)
