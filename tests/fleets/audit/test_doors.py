"""The audit in the API and the admin."""

import re
from datetime import timedelta
from uuid import uuid4

import pytest

from dstackd.core.models import Event, Member, User
from dstackd.core.nudges import Task
from fleets.api.audit import routes
from fleets.models.audit import Audit, AuditedAccount, Orphan
from tests.fleets.audit.auditor import ids, states
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of


def choosing(*vms):
    return {"ids": [str(orphan.id) for orphan in Orphan.objects.filter(resource_id__in=ids(vms))]}


def listed(api, **body):
    return {orphan["resource_id"]: orphan for orphan in api.post("orphans/list", body)}


def test_every_route_is_for_the_projects_admins(api_as):
    others = [api_as("stranger"), api_as("member", "user"), api_as("manager", "manager")]
    ann = api_as("ann", "admin")

    for url in routes.urls:
        path = str(url.pattern).split(">/")[1]
        body = {"ids": []} if path.endswith(("keep", "remove")) else {}
        assert [api.request(path, body).status for api in (*others, ann)] == [403, 403, 403, 200], path


def test_a_projects_admin_sees_keeps_and_removes_its_orphans(auditor, cloud, api_as, nudges):
    ann, kept, doomed = api_as("ann", "admin"), auditor.leak(), auditor.stray()
    assert ann.post("audit/get")["backends"][0]["tried_at"] is None
    with nudges(Task.AUDIT_BACKEND) as woken:
        ann.post("audit/start")
    assert woken == [auditor.account.id]
    auditor.audit(minutes_later=0.001)

    shown, overview = listed(ann), ann.post("audit/get")
    expected = {
        "kind": "machine",
        "status": "found",
        "price": auditor.offer()[0].price,
        "is_origin_known": True,
    }
    assert shown[kept.id].items() >= expected.items()
    assert shown[kept.id]["remove_at"] > shown[kept.id]["created_at"] == overview["backends"][0]["whole_at"]
    assert overview["orphans"]["price"] == pytest.approx(sum(it["price"] for it in shown.values()))

    unknown = str(uuid4())
    assert unknown in ann.refused("orphans/remove", {"ids": [*choosing(kept)["ids"], unknown]}).message
    ann.post("orphans/keep", choosing(kept, doomed))
    with nudges(Task.AUDIT_BACKEND) as woken:
        ann.post("orphans/remove", choosing(doomed))
    assert woken == [auditor.account.id]
    auditor.audit()
    assert "has been asked to remove it" in ann.refused("orphans/keep", choosing(doomed)).message
    auditor.audit(minutes_later=60)

    assert cloud.machines() == [kept]
    assert [(it["status"], it["remove_at"]) for it in listed(ann).values()] == [("kept", None)]
    assert listed(ann, include_closed=True)[doomed.id]["status"] == "removed"
    assert Event.objects.filter(actor__name="ann").count() == 3


def test_an_orphan_that_may_be_another_projects_takes_an_admin_of_both(auditor, api_as):
    lab, ann = auditor.neighbour(), api_as("ann", "admin")
    own, theirs, unknown = auditor.leak(), lab.leak(), auditor.stray()
    auditor.audit()

    assert (listed(ann).keys(), listed(lab.api).keys()) == (ids([own, unknown]), ids([theirs, unknown]))
    for route in ("orphans/keep", "orphans/remove"):
        assert ann.refused(route, choosing(theirs)).code == "resource_not_exists"
        assert "an admin of all" in ann.refused(route, choosing(own, unknown), status=403).message
    assert set(states().values()) == {"found"}

    ann.post("orphans/keep", choosing(own))
    Member.objects.create(project=lab.account.project, user=User.objects.get(name="ann"), role="admin")
    ann.post("orphans/remove", choosing(unknown))
    assert states() == {own.id: "kept", theirs.id: "found", unknown.id: "removing"}

    Orphan.objects.filter(resource_id=unknown.id).update(provider_id="another")
    assert listed(ann).keys() == {own.id}


def test_the_admin_shows_the_total_and_keeps_or_removes(auditor, cloud, admin):
    auditor.now -= timedelta(hours=2)
    console, kept, doomed = Console(admin), auditor.leak(cloud.GPU), auditor.leak(cloud.GPU)
    auditor.audit(minutes_later=60)
    one_page, price = console.list_queries(Orphan), auditor.offer(cloud.GPU)[0].price
    rows = [Orphan.objects.get(resource_id=vm.id) for vm in (kept, doomed)]
    page = " ".join(text_of(console.get(list_url(Orphan))).split())
    assert f"2 open, at ${2 * price:.2f} an hour." in page
    assert float(re.search(r"were found: \$([\d.]+)\. ", page)[1]) == pytest.approx(2 * price, rel=0.05)
    assert "Orphan found" in console.read(rows[0])

    console.act("keep", rows[0])
    assert "whatever runs on it" in text_of(console.act("remove_now", rows[1], confirmed=False))
    assert states() == {kept.id: "kept", doomed.id: "found"}
    console.act("remove_now", rows[1])
    auditor.stray()
    auditor.audit()
    auditor.audit()

    assert (kept.state, doomed.state) == ("running", "gone")
    assert "orphans no longer" in text_of(console.act("keep", rows[1]))
    assert console.rows(Orphan)[-1] == rows[1]
    assert len(console.list_queries(Orphan)) == len(one_page)


def test_the_admin_shows_how_each_audit_went_and_starts_one(auditor, admin, nudges):
    console, account = Console(admin), AuditedAccount.objects.get()
    assert "never" in console.read(account)
    with nudges(Task.AUDIT_BACKEND) as woken:
        console.act("audit_now", account)
    assert woken == [account.id]

    vm, volume = auditor.stray(), auditor.add_volume("datasets")
    auditor.audit()
    Audit.objects.update(error=MARKUP, missing_volume_ids=[str(volume.id)])

    page = console.read(account)
    assert [text for text in (vm.id, ">datasets<", f"{auditor.now:%H:%M} UTC") if text not in page] == []
    assert all(map(console.shows_markup_as_text, (list_url(AuditedAccount), row_url(account))))
