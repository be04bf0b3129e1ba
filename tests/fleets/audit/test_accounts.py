"""Several accounts: at one provider account, at two providers, and on their way out."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection, transaction

from backends.models import Account
from dstackd.core.changes import Conflict
from dstackd.core.errors import Refused
from dstackd.core.nudges import Task
from fleets.audit.actions import keep_orphans, refuse_while_it_has_orphans
from fleets.audit.reconciler import audit_account
from fleets.audit.tasks import audit_backend, audit_backends
from fleets.models import Instance
from fleets.models.audit import Audit, Orphan
from tests.fleets.audit.auditor import events, ids, states
from tests.support.clouds import on_every_cloud
from tests.support.waiting import wait_until


@on_every_cloud
def test_projects_that_share_a_provider_account_share_its_orphans_and_keep_their_machines(auditor, cloud):
    lab = auditor.neighbour(regions=[cloud.REGIONS[0]])
    owned = [auditor.vm_of(auditor.launch(region=1)), lab.vm_of(lab.launch())]
    near, far = lab.leak(), auditor.leak(region=1)

    for each in (auditor, lab, auditor, lab):
        each.audit()
    assert states() == {near.id: "found", far.id: "found"}
    assert dict(Orphan.objects.values_list("resource_id", "account")) == {
        near.id: lab.account.id,
        far.id: auditor.account.id,
    }
    assert len(events("Orphan")) == 2

    auditor.audit(minutes_later=60)
    assert ids(cloud.machines()) == ids(owned)
    assert not Instance.objects.exclude(machine_due_at=None)


def test_an_older_listing_never_overrules_a_newer_one(auditor, cloud):
    lab, vm = auditor.neighbour(), auditor.stray()
    auditor.audit(minutes_later=10)
    tags, vm.tags = vm.tags, {}
    lab.audit()
    assert states() == {vm.id: "found"}

    auditor.audit()
    vm.tags = tags
    lab.audit()
    assert states() == {vm.id: "gone"}


def sessions(condition):
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_stat_clear_snapshot()")
        cursor.execute(
            f"SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND {condition}"
        )
        return cursor.fetchone()[0]


@pytest.mark.django_db(transaction=True)
def test_audits_call_outside_transactions_and_two_at_once_report_once(auditor, cloud):
    lab, vms, open_transactions = auditor.neighbour(), [auditor.stray() for _ in range(3)], []

    def audit(account):
        with closing(connection):
            audit_account(account.id, now=auditor.now)

    def count_open_transactions():
        with closing(connection):
            open_transactions.append(sessions("state = 'idle in transaction'"))

    with ThreadPoolExecutor(2) as pool, transaction.atomic():
        list(Account.objects.select_for_update())  # Holds both up as they are about to write.
        audits = pool.map(audit, [auditor.account, lab.account])
        wait_until(lambda: sessions("wait_event_type = 'Lock'") == 2, what="both audits")
    list(audits)
    assert (states().keys(), len(events("Orphan found"))) == (ids(vms), 3)

    for action in ("list", "terminate"):
        cloud.hook("before", action, count_open_transactions)
    auditor.audit(minutes_later=60)
    assert open_transactions == [0, 0]


def test_one_broken_backend_stops_no_others_audit(auditor, cloud, start_cloud, nudges):
    lab = auditor.neighbour(start_cloud("aws"))
    vm = lab.stray()
    cloud.fail("any", "auth", times=100)

    with nudges(Task.AUDIT_BACKEND) as woken:
        audit_backends.run()
    for account_id in woken:
        audit_backend.run(str(account_id))

    assert states() == {vm.id: "found"}
    assert {it.account.name: bool(it.error) for it in Audit.objects.all()} == {"gcp": True, "aws": False}


def test_a_listing_made_with_a_configuration_that_has_since_changed_is_dropped(auditor):
    auditor.stray()
    auditor.meanwhile("after", "list", lambda: Account.objects.update(deleted_at=auditor.now))

    with pytest.raises(Conflict):
        auditor.audit()
    auditor.audit()

    assert states() == {}


def test_a_backend_does_not_let_go_of_an_orphan_that_only_it_can_remove(auditor, cloud, admin):
    near, far = auditor.leak(region=0), auditor.leak(region=1)
    auditor.add_disk(auditor.account.id)
    auditor.audit()

    def stranded(kept_regions):
        try:
            refuse_while_it_has_orphans(auditor.account, kept_regions, sender=Account)
        except Refused as refusal:
            return [vm for vm in (near, far) if vm.id in str(refusal)] or str(refusal)
        return []

    assert [stranded(kept) for kept in (None, cloud.REGIONS[:1], cloud.REGIONS)] == [[near, far], [far], []]
    lab = auditor.neighbour(regions=[cloud.REGIONS[0]])
    assert stranded(None) == [far]
    Orphan.objects.update(account=lab.account)
    assert "remove: 1 of other projects." in stranded(None)
    keep_orphans([Orphan.objects.get(resource_id=far.id).id], actor=admin)
    assert stranded(None) == []


def test_an_orphan_passes_to_a_backend_that_remains_and_is_unwatched_after_the_last(auditor, cloud, admin):
    lab, vm = auditor.neighbour(), auditor.stray()
    auditor.audit()

    auditor.api.post("backends/delete", {"backends_names": [cloud.TYPE]})
    audit_backends.run()
    lab.audit(minutes_later=2)
    orphan = Orphan.objects.open().get(account=lab.account)

    keep_orphans([orphan.id], actor=admin)
    lab.api.post("backends/delete", {"backends_names": [cloud.TYPE]})
    audit_backends.run()
    assert (states(), len(events("It may still be billed"))) == ({vm.id: "unwatched"}, 1)


def test_an_orphan_that_is_listed_outside_the_backends_regions_is_removed_too(auditor, cloud):
    vm = auditor.leak(region=1)
    auditor.api.post("backends/update", cloud.config | {"regions": [cloud.REGIONS[0]]})

    for _ in range(3):
        auditor.audit(minutes_later=30)
        audit_backends.run()

    assert (vm.state, states()) == ("gone", {vm.id: "removed"})
