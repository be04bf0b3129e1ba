"""What the cloud has and the database does not."""

from datetime import timedelta
from uuid import uuid4

import pytest
import yaml

from backends.protocol import SERVER_TAG, Container, RegistryLogin
from dstackd.core.nudges import Task
from fleets.audit.actions import keep_orphans, remove_orphans
from fleets.models import Launch
from fleets.models.audit import Audit, Orphan
from tests.fleets.audit.auditor import Auditor, events, ids, states
from tests.support.clouds import has, on_clouds, on_every_backend, on_every_cloud

GRACE = 30  # In minutes.

on_aws = on_clouds("aws")


@on_every_backend
def test_only_this_servers_unowned_machines_go_and_only_after_the_grace(auditor, cloud, nudges):
    owned, unanswered = auditor.launch(), auditor.plan()
    auditor.backend.launch(unanswered.ticket)  # The server was killed before it stored the answer.
    cloud.add_machine(auditor.backend.ownership_tags(uuid4()) | {SERVER_TAG: uuid4().hex})
    cloud.add_machine({})
    innocent = ids(cloud.machines())
    orphans = ids([auditor.leak(), auditor.stray(), auditor.stray(owned.id)])

    auditor.audit()
    auditor.audit(minutes_later=GRACE - 1)
    assert states() == dict.fromkeys(orphans, "found")
    assert cloud.count("terminate") == 0

    with nudges(Task.AUDIT_BACKEND) as confirmations:
        auditor.audit()
    assert ids(cloud.machines()) == innocent
    assert (states(), confirmations) == (dict.fromkeys(orphans, "removing"), [auditor.account.id])

    auditor.audit()
    auditor.audit()
    assert states() == dict.fromkeys(orphans, "removed")
    assert [len(events(part)) for part in ("Orphan found", "Removing orphan", "was removed")] == [3, 3, 3]


@on_every_cloud
def test_an_orphan_costs_its_price_for_as_long_as_it_runs(auditor, cloud, settings):
    settings.ORPHAN_GRACE = timedelta(days=1)
    leaked, forgotten = auditor.leak(), auditor.launch(cloud.GPU, region=1)
    offer_data = Launch.objects.get(machine_id=leaked.id).offer_data | {"price": 7.0}
    Launch.objects.filter(machine_id=leaked.id).update(offer_data=offer_data)
    vm, price = auditor.vm_of(forgotten), forgotten.offer.price
    forgotten.delete()  # As after a restored backup.

    auditor.audit()
    assert dict(Orphan.objects.values_list("resource_id", "price")) == {leaked.id: 7, vm.id: price}
    assert len(events(f"{leaked.id} in {leaked.zone}, at $7.0000 an hour. It is removed after")) == 1

    cloud.end(leaked, "stopped")
    auditor.audit(minutes_later=120)
    cloud.end(vm)
    auditor.audit(minutes_later=60)

    assert states() == {leaked.id: "found", vm.id: "gone"}
    costs = {it.resource_id: it.cost_at(auditor.now + timedelta(hours=5)) for it in Orphan.objects.all()}
    assert costs == {leaked.id: pytest.approx(14), vm.id: pytest.approx(3 * price)}
    assert Orphan.objects.totals(auditor.now) == (1, 0, 0, 14)


@on_every_cloud
def test_a_removal_is_repeated_until_the_machine_is_unlisted_and_stops_no_other(auditor, cloud, nudges):
    stubborn, easy = sorted([auditor.stray(), auditor.stray()], key=lambda vm: vm.id)
    auditor.audit()

    cloud.fail("terminate", "auth")
    auditor.audit(minutes_later=GRACE)
    assert cloud.machines() == [stubborn]

    for how in ("server_error", "throttled"):
        cloud.fail("terminate", how)
        with nudges(Task.AUDIT_BACKEND) as confirmations:
            auditor.audit()
        assert (states(), confirmations) == ({stubborn.id: "removing", easy.id: "removed"}, [])
        assert Orphan.objects.open().get().error
    assert len(events("failed, and is tried again")) == 1

    auditor.audit()
    assert cloud.machines() == []


@on_aws
def test_a_removal_that_was_accepted_in_vain_is_repeated_but_not_in_a_loop(auditor, cloud, nudges):
    vm = auditor.stray()
    auditor.audit()
    auditor.audit(minutes_later=GRACE)
    vm.state = "running"

    with nudges(Task.AUDIT_BACKEND) as confirmations:
        auditor.audit()

    assert (cloud.count("terminate"), confirmations) == (2, [])


@on_every_cloud
def test_a_launch_that_begins_or_ends_during_the_listing_leaves_no_orphan(auditor, cloud):
    ending, beginning, brief = auditor.launch(), auditor.launch(), auditor.launch()
    Launch.objects.exclude(id=ending.id).delete()
    ended_at = auditor.now

    def begin_and_end():
        beginning.save()
        Launch.objects.filter(id=ending.id).update(closed_at=ended_at)  # By a pass that began long ago.
        brief.closed_at = auditor.now
        brief.save()

    auditor.meanwhile("after", "list", begin_and_end)
    auditor.audit()
    assert states() == {}

    auditor.audit()
    assert states().keys() == {ending.machine_id, brief.machine_id}


@on_every_cloud
def test_what_is_kept_or_owned_at_the_last_moment_survives(auditor, cloud, admin):
    first, kept, adopted = sorted((auditor.leak() for _ in range(3)), key=lambda vm: vm.id)
    auditor.audit()

    def rescue():
        keep_orphans([Orphan.objects.get(resource_id=kept.id).id], actor=admin)
        Launch.objects.filter(machine_id=adopted.id).update(closed_at=None)

    auditor.meanwhile("before", "terminate", rescue)
    auditor.audit(minutes_later=GRACE)

    assert ids(cloud.machines()) == {kept.id, adopted.id}
    assert states() == {first.id: "removing", kept.id: "kept", adopted.id: "owned"}


@on_every_cloud
def test_one_list_that_misses_an_orphan_neither_hastens_its_end_nor_undoes_keeping_it(auditor, cloud, admin):
    kept, other = auditor.stray(), auditor.stray()
    auditor.audit()
    keep_orphans([Orphan.objects.get(resource_id=kept.id).id], actor=admin)

    for vm in (kept, other):
        tags, vm.tags = vm.tags, {}
    auditor.audit(minutes_later=GRACE)
    assert set(states().values()) == {"gone"}
    kept.tags = other.tags = tags
    auditor.audit()
    assert states() == {kept.id: "kept", other.id: "found"}

    auditor.audit(minutes_later=GRACE)
    assert cloud.machines() == [kept]


@on_every_backend
def test_a_failed_listing_concludes_nothing_and_is_shown(auditor, cloud):
    vms = [auditor.leak(region=0), auditor.leak(region=1 if has(cloud, "instance_types") else 0)]
    launch = auditor.launch()
    auditor.audit()
    whole_at = auditor.now
    for vm in cloud.machines():
        cloud.end(vm)

    cloud.fail("any", "auth", times=100)
    auditor.audit(minutes_later=GRACE)
    auditor.audit()

    audit = Audit.objects.get()
    launch.instance.refresh_from_db()
    assert (states(), launch.instance.machine_due_at) == (dict.fromkeys(ids(vms), "found"), None)
    assert (audit.whole_at, audit.tried_at, bool(audit.error)) == (whole_at, auditor.now, True)

    cloud.mend()
    auditor.audit()
    assert states() == dict.fromkeys(ids(vms), "gone")
    assert Audit.objects.values_list("whole_at", "error").get() == (auditor.now, "")
    assert events("The audit is") == [f"The audit is incomplete: {audit.error}", "The audit is whole again"]


@on_aws
def test_a_region_that_fails_hides_only_its_own(auditor, cloud):
    vms = [auditor.leak(region=0), auditor.leak(region=1)]
    auditor.audit()
    whole_at = auditor.now
    for vm in vms:
        cloud.end(vm)

    cloud.fail("list", "server_error")
    auditor.audit()

    audit = Audit.objects.get()
    assert sorted(states().values()) == ["found", "gone"]
    assert audit.error.startswith(f"{Orphan.objects.open().get().region}: ")
    assert audit.whole_at == whole_at


@on_aws
def test_an_address_shares_its_machines_fate(auditor, cloud, admin):
    launches = [auditor.launch(cloud.BIG, is_clustered=True) for _ in range(3)]
    for launch in launches:
        auditor.backend.complete(launch.ticket, auditor.backend.find(launch.ticket))
    _, kept, doomed = launches
    auditor.close(kept)
    auditor.close(doomed)
    auditor.audit()
    addresses = {it.token: it for it in Orphan.objects.filter(kind="address")}
    assert addresses.keys() == {kept.id, doomed.id}
    assert addresses[kept.id].price > 0

    keep_orphans([Orphan.objects.get(resource_id=kept.machine_id).id], actor=admin)
    remove_orphans([Orphan.objects.get(resource_id=doomed.machine_id).id], actor=admin)
    auditor.audit()
    auditor.audit()
    assert (len(cloud.machines()), len(cloud.addresses())) == (2, 2)
    assert addresses[doomed.id].resource_id not in cloud.addresses()

    auditor.audit(minutes_later=GRACE)
    Orphan.objects.filter(id=addresses[kept.id].id).delete()  # As if it were listed only now.
    auditor.audit()
    assert set(Orphan.objects.open().values_list("kind", "status")) == {
        ("machine", "kept"),
        ("address", "kept"),
    }
    assert len(cloud.addresses()) == 2


def test_a_longer_grace_protects_what_was_found_before(auditor, cloud, settings):
    vm = auditor.stray()
    auditor.audit()

    settings.ORPHAN_GRACE = timedelta(days=30)
    auditor.audit(minutes_later=24 * 60)

    assert cloud.machines() == [vm]


@on_clouds("runpod")
def test_a_registry_login_shares_its_machines_fate(auditor, cloud, admin):
    private = Container("team/trainer:1", RegistryLogin("robot", "pull-s3cret"))
    _owned, kept, doomed = (auditor.launch(container=private) for _ in range(3))
    auditor.close(kept)
    auditor.close(doomed)
    auditor.audit()
    assert set(Orphan.objects.filter(kind="login").values_list("token", flat=True)) == {kept.id, doomed.id}

    keep_orphans([Orphan.objects.get(resource_id=kept.machine_id).id], actor=admin)
    auditor.audit(minutes_later=GRACE)
    assert (len(cloud.machines()), len(cloud.leftovers())) == (2, 2)


@on_clouds("kubernetes")
def test_an_orphan_is_found_in_a_context_with_the_longest_name(api, cloud):
    name = "arn:aws:eks:us-east-1:123456789012:cluster/".ljust(100, "x")
    kubeconfig = yaml.safe_load(cloud.config["kubeconfig"]["data"])
    kubeconfig["contexts"][0]["name"] = name
    auditor = Auditor(api, cloud, kubeconfig={"data": yaml.safe_dump(kubeconfig)}, contexts=[name])
    auditor.stray()

    auditor.audit()
    assert Orphan.objects.get().region == name
