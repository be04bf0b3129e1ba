"""No step reloads a page: what comes later has to arrive by itself."""

import sys

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP
from tests.support.journeys import admins_page, plan, press, region
from tests.support.ports import free_ports

TASK = """
type: task
name: browsed
commands:
  - echo '{markup} began'; seq 40000
  - until [ -e {signal} ]; do sleep 0.1; done
  - head -c 200000 /dev/zero  # Whole windows of the log with nothing to show.
  - echo 'went on'; sleep 600
"""
SERVICE = """
type: service
name: browsed-web
port: {port}
stop_duration: 1s
commands:
  - echo this is {version}
  - exec {python} -m http.server -b 127.0.0.1 $DSTACKD_PORT
"""


@pytest.mark.parametrize(
    "shared_server", [pytest.param("embedded", marks=pytest.mark.xdist_group("embedded"))], indirect=True
)
def test_a_task_and_a_service_from_yaml_to_their_end(server, tmp_path):
    with admins_page(server) as page:
        follow_a_task(page, server.api, tmp_path / "go-on")
        roll_a_service_back(page)


def follow_a_task(page, api, signal):
    status, log = page.get_by_role("status", name="Status"), page.get_by_role("log")
    plan(page, TASK.format(markup=MARKUP, signal=signal))
    expect(region(page, "Offers")).to_contain_text("local")
    press(page, "Apply")
    expect(status).to_contain_text("running")
    expect(log).to_contain_text("39999\n40000")
    signal.touch()
    expect(log).to_contain_text("went on")

    page.get_by_role("button", name="Latest").click()
    expect(log).not_to_contain_text("began")
    page.get_by_label("Search the whole log").fill("BEGAN")
    page.get_by_role("button", name="Find", exact=True).click()
    expect(page.get_by_role("status", name="Findings")).to_have_text("1 line in the whole log.")
    page.get_by_role("button", name=f"{MARKUP} began").click()
    expect(log.locator("mark")).to_have_text(f"{MARKUP} began")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    run = api.find("browsed")
    assert download.value.suggested_filename == "browsed-0-0-attempt-1.log"
    assert download.value.path().read_bytes() == api.logs(run)

    press(page, "Change priority")
    page.get_by_label("Priority").fill("40")
    press(page, "Change priority")
    expect(region(page, "Spec")).to_contain_text("priority: 40")
    press(page, "Stop")
    expect(status).to_have_text("terminated Stopped by a user.")
    expect(region(page, "Events").get_by_role("row", name="running -> terminating (stopped")).to_contain_text(
        "admin"
    )

    press(page, "Run again")
    press(page, "Run again")
    expect(log).to_contain_text("went on")
    press(page, "Abort")
    expect(status).to_have_text("terminated Aborted by a user.")
    page.goto("/admin/runs/run/?q=browsed")
    expect(page.locator("#result_list .field-name")).to_have_text(["browsed-again", "browsed"])


def roll_a_service_back(page):
    port = free_ports(3)
    for number, version in enumerate(("one", "two")):
        plan(page, SERVICE.format(version=version, port=port, python=sys.executable))
        if number:
            expect(region(page, "What changes").locator(".added")).to_contain_text("this is two")
        press(page, "Apply")
        deployment = region(page, "Deployments").get_by_role("row", name=f"Deployment {number}")
        expect(deployment.get_by_role("cell", name="yes")).to_be_visible()  # It is completed.
        expect(page.get_by_role("log")).to_contain_text(f"this is {version}")

    press(page, "Roll back")
    press(page, "Roll back")

    expect(region(page, "Deployments")).to_contain_text("Deployment 2 (current)")
    expect(page.get_by_role("log")).to_contain_text("this is one")
    choice = page.get_by_label("Job and attempt")
    second = choice.locator("option", has_text="browsed-web-0-1, attempt 1").get_attribute("value")
    with page.expect_navigation():
        choice.select_option(second)
    expect(page.get_by_role("log")).to_contain_text("this is two")
    page.get_by_role("link", name="local", exact=True).click()
    expect(region(page, "Who holds blocks")).to_contain_text("browsed-web")
