"""Hosts that several projects or users share, as the real client shows them."""

import re

from tests.hosts.marks import needs_namespace, patient
from tests.support.api import add_member, add_project
from tests.support.attachments import Attachment
from tests.support.clients import Client, row
from tests.support.fleets import SMALL
from tests.support.proxied import Proxied
from tests.support.waiting import wait_until

pytestmark = patient

HOLD = "echo $KEY $IFACE $(cat note) held; until [ -e release ]; do sleep 0.05; done"


def test_an_importer_gets_its_share_and_attaches_and_serves_on_a_borrowed_host(
    server, api, fleet, lab, tmp_path
):
    host = lab.host()
    host.add_gpus(count=2)
    fleet.start(host, blocks=2, env={"IFACE": "ib0"})
    importer = add_project(api)
    importer.post("secrets/create_or_update", {"name": "key", "value": "own"})
    _, ann = add_member(importer, "admin")
    owner, guest = (
        Client("0.22.5", tmp_path / it.project).sign_in(server.url, it.token, it.project) for it in (api, ann)
    )
    rack, export = f"{api.project}/rack", f"{api.project}/gpus"
    there = {"fleets": [rack], "resources": SMALL}

    printed = owner.cli("export", "create", "gpus", "--fleet", "rack", "--importer", ann.project)
    assert re.search(rf"gpus +rack +- +{ann.project}", printed)
    assert re.search(rf"{export} +rack", guest.cli("import"))
    assert rack in guest.cli("fleet")
    assert '"(hidden)"' in guest.cli("fleet", "get", rack, "--json")

    # The lender holds both GPUs, and is first in the queue.
    lasting, brief = fleet.hold(), fleet.hold()
    older = fleet.submit(HOLD, name="older", retry=True)
    importer.post("allowances/set", {"queue_duration": "1h", "max_gpus": {"H100": 1}})
    (guest.home / "note").write_text("uploaded")
    task = {"name": "fit", "commands": [HOLD], "env": {"KEY": "${{ secrets.key }}"}, "files": ["note:note"]}
    guest.apply(task | there)
    run = ann.find("fit")
    wait_until(lambda: "busy" in ann.get(run)["status_message"], what="a wait without `retry`")
    api.stop(brief, abort=True)
    ann.wait_for_output(run, b"held")
    assert "waiting" in row(owner.cli("ps"), "older")

    service = Proxied(server.url, ann, **there)
    wait_until(lambda: "quota" in ann.get(service.run)["status_message"], what="the service's reason")
    assert f"quota of project {ann.project} for H100 GPUs, 1, has too few left" in guest.cli("ps")
    api.stop(older, lasting, abort=True)
    importer.post("allowances/set", {"max_gpus": {}})
    service.ready()

    guest.cli("import", "delete", export, "-y")
    assert ann.post("fleets/list", {"include_imported": True}) == []
    assert service.call().status == 200
    service.end()
    with Attachment(ann, run) as job:
        job.attempt("touch release")
    assert (ann.wait(run)["status"], ann.logs(run).split()) == (
        "done",
        [b"own", b"ib0", b"uploaded", b"held"],
    )


def test_idle_quota_is_borrowed_until_its_owner_wants_it_back(server, api, fleet, lab, tmp_path):
    host = lab.host()
    host.add_gpus(count=2)
    fleet.start(host, blocks=2)
    borrower = add_project(api)
    owner, guest = (
        Client("0.22.5", tmp_path / it.project).sign_in(server.url, it.token, it.project)
        for it in (api, borrower)
    )
    owner.cli("export", "create", "gpus", "--fleet", "rack", "--importer", borrower.project)
    api.post("allowances/set", {"max_gpus": {"H100": 1}})
    borrower.post("allowances/set", {"max_gpus": {"H100": 1}, "may_borrow": True})
    both = {"name": "spare", "commands": [HOLD], "resources": SMALL | {"gpu": "H100:2"}, "priority": 50}

    refusal = guest.apply(both, status=1)
    assert f"it needs 2 GPUs, and `max_gpus.h100` of project {borrower.project} is 1" in refusal
    guest.apply(both | {"tags": {"dstackd-preemptible": "true"}})
    spare = borrower.find("spare")
    borrower.wait_for_output(spare, b"held")

    # With a lower priority, and without `retry`.
    owner.apply({"name": "own", "commands": [HOLD], "resources": SMALL | {"gpu": "H100:1"}})
    own = api.find("own")
    api.wait_for_output(own, b"held")
    wait_until(lambda: "quota" in borrower.get(spare)["status_message"], what="the borrower's reason")
    waiting = row(guest.cli("ps"), "spare")
    assert f"quota of project {borrower.project} for H100 GPUs, 1, has too few left" in waiting
    assert "borrowed quota" in guest.cli("event", "--within-run", "spare")

    api.stop(own, abort=True)
    borrower.wait_for_output(spare, b"held")
    borrower.stop(spare, abort=True)
    borrower.wait(spare)


@needs_namespace
def test_a_host_on_which_different_users_jobs_cannot_start_is_cordoned(server, api, fleet, lab, tmp_path):
    broken, sound = lab.hosts(2)
    fleet.start(broken, sound)
    (workloads,) = broken.home.glob(".dstackd-agent/*/workloads")
    workloads.chmod(0o500)
    _, ann = add_member(api, "user")
    client = Client("0.22.5", tmp_path).sign_in(server.url, ann.token, ann.project)
    task, cause = {"commands": ["true"], "resources": SMALL}, "Cannot prepare the job on its host"

    for _ in range(2):
        assert api.wait(fleet.submit(instances=["rack-0"]))["status"] == "failed"
    client.apply(task | {"name": "third", "instances": ["rack-0"]})
    wait_until(lambda: api.post("instances/list_cordoned"), what="the cordon")

    assert "Cordoned: 3 jobs of 2 users failed to start" in client.cli("fleet")
    assert f"cordoned by the server: 3 jobs of 2 users failed to start. {cause}" in client.cli("event")
    client.apply(task | {"name": "fourth"})
    assert ann.wait(ann.find("fourth"))["status"] == "done"
