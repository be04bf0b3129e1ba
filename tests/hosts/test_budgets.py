"""A budget runs low and out on a stand-in cloud, as the real client shows it."""

import re
import sqlite3
from contextlib import closing
from urllib.parse import urlencode

from tests.bench.console import Visitor
from tests.hosts.checks import wait_for_no_machine
from tests.hosts.marks import needs_namespace
from tests.support.clients import Client, row, version_for
from tests.support.cloud_estate import cloud_fleet
from tests.support.waiting import wait_until

pytestmark = needs_namespace

SWEEPS = "/admin/django_celery_beat/periodictask/"


def age_the_machines_by_an_hour(server):
    with closing(sqlite3.connect(server.data_dir / "dstackd.db", timeout=30)) as database, database:
        for table in ("fleets_instance", "fleets_launch"):
            database.execute(f"UPDATE {table} SET created_at = datetime(created_at, '-1 hour')")
        database.execute("UPDATE usage_mark SET recorded_until = datetime(recorded_until, '-1 hour')")


def keep_books(admin):
    """By the console's *Run now*, since beat would take up to a minute."""
    page = admin.read(f"{SWEEPS}?q=record_usage")
    form = dict(re.findall(r'name="(csrfmiddlewaretoken|_selected_action)" value="(\w+)"', page))
    assert "Started" in admin.read(SWEEPS, urlencode(form | {"action": "run_now"}).encode())


def test_a_budget_warns_refuses_a_launch_and_stops_cloud_work(deploy_with_cloud, tmp_path):
    cloud, server = deploy_with_cloud("gcp", "embedded")
    api, admin = server.api, Visitor(server.url, "admin", server.api.token)
    client = Client(version_for(server), tmp_path / "home").sign_in(server.url, api.token)
    task = {"image": "busybox", "commands": ["echo up", "sleep 600"]}

    def spent():
        return api.post("allowances/list")[0]["spent"]

    def statuses():
        return [instance["status"] for instance in api.post("/api/instances/list")]

    api.post("allowances/set", {"monthly_budget": 1000, "warn_at_percent": 1, "stops_at_budget": True})
    api.post("fleets/apply", {"plan": {"spec": cloud_fleet()}})
    client.apply(task | {"name": "train"})
    api.wait_for_output(train := server.api.find("train"), b"up")
    age_the_machines_by_an_hour(server)
    keep_books(admin)
    wait_until(spent, timeout=180, what="the ledger")  # It has nothing in a month's first two minutes.

    api.post("allowances/set", {"monthly_budget": 90 * spent()})
    keep_books(admin)
    wait_until(lambda: any("Budget warning" in event for event in api.events()), what="the warning")
    assert "running" in row(client.cli("ps"), "train")

    api.post("allowances/set", {"monthly_budget": spent() / 2})
    keep_books(admin)
    assert api.wait(train)["status"] == "failed"
    wait_until(lambda: "busy" not in statuses(), what="its instance to be free")
    keep_books(admin)
    wait_for_no_machine(cloud, api)

    client.apply(task | {"name": "next", "retry": True})
    wait_until(lambda: "budget" in server.api.find("next")["status_message"], what="the next run's reason")
    table = client.cli("ps", "-a", "-v")
    assert re.search(r"The monthly budget of project main, \S+, is spent", row(table, "train"))
    assert "the monthly budget of project main has too little left" in row(table, "next")

    api.post("fleets/apply", {"plan": {"spec": cloud_fleet("spare", nodes=2)}})
    wait_until(lambda: api.post("fleets/get", {"name": "spare"})["status_message"], what="the fleet's reason")
    events = client.cli("event")
    assert events.count("Budget warning at 1%: project main has spent") == 1
    assert events.count("Budget reached: project main has spent") == 1
    assert "Not launching 2 instances: the monthly budget of project main" in events
    assert len(cloud.vms) == 1
