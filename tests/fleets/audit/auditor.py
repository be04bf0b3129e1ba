"""A project's account at a stand-in cloud, with the test for a clock and for the loop that launches."""

from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

from django.db import connections
from django.utils import timezone

from backends.calls import backend_of
from backends.protocol import Container, Order
from backends.stock import load_stalls
from dstackd.core.actions.projects import create_project
from dstackd.core.models import Event, User
from dstackd.core.nudges import Task, accept_nudge
from dstackd.core.ssh_keys import generate_key_pair
from fleets.audit.reconciler import audit_account
from fleets.models import Fleet, Instance, Launch
from fleets.models.audit import Orphan
from fleets.models.volumes import Volume
from tests.support.clouds import connect
from tests.support.estate import BARE_FLEET

KEY = generate_key_pair("dstackd").public


def states():
    return {orphan.resource_id: orphan.state for orphan in Orphan.objects.all()}


def events(part):
    found = Event.objects.filter(message__icontains=part).order_by("recorded_at")
    return list(found.values_list("message", flat=True))


def ids(vms):
    return {vm.id for vm in vms}


class Auditor:
    def __init__(self, api, cloud, **config):
        self.api, self.cloud = api, cloud
        self.account = connect(api, cloud, **config)
        self.backend = backend_of(self.account)
        self.now = timezone.now()

    def neighbour(self, cloud=None, **config):
        """Another project, with the same provider account unless it is given another cloud."""
        create_project("lab", owner=User.objects.get(name="admin"), actor=None)
        return Auditor(self.api.using(project="lab"), cloud or self.cloud, **config)

    def audit(self, *, minutes_later=1):
        self.now += timedelta(minutes=minutes_later)
        accept_nudge(Task.AUDIT_BACKEND, self.account.id)  # Else an earlier nudge would hide the next.
        audit_account(self.account.id, now=self.now)

    def offer(self, instance_type=None, region=0):
        wanted = (instance_type or self.cloud.SMALL, self.cloud.REGIONS[region], False)
        (stall,) = (it for it in load_stalls(self.account.project_id) if it.account_id == self.account.id)
        for listing in stall.shelf.listings:
            if (listing.offer.instance_type, listing.offer.region, listing.offer.spot) == wanted:
                hardware = replace(listing.offer.hardware, disk_mib=100 * 1024)
                if listing.traits.is_divisible:
                    hardware = replace(hardware, cpus=1, memory_mib=1024, disk_mib=1024)
                zone = min(listing.zones, default=None)
                return replace(listing.offer, hardware=hardware, availability_zone=zone), listing
        raise AssertionError(f"{wanted} is not on offer")

    def plan(self, instance_type=None, *, region=0, **order):
        """An open launch that has not called its provider yet."""
        (offer, listing), token, project = self.offer(instance_type, region), uuid4(), self.account.project
        fleet = Fleet.objects.create(project=project, name=f"f{token.hex}", kind="cloud", spec=BARE_FLEET)
        launch = Launch(
            id=token,
            instance=Instance.objects.create(project=project, fleet=fleet, number=0, name="pool-0"),
            account=self.account,
            offer_data=Instance.dump_offer(offer),
            created_at=self.now,
            checked_at=self.now,
        )
        if offer.is_container:
            order.setdefault("container", Container("team/trainer:1"))
        launch.ticket = self.backend.prepare(
            Order(token, "pool-0", offer, KEY, details=listing.details, **order)
        )
        launch.save()
        return launch

    def launch(self, instance_type=None, **options):
        launch = self.plan(instance_type, **options)
        launch.machine_id = self.backend.launch(launch.ticket).id
        launch.save()
        return launch

    def vm_of(self, launch):
        return next(vm for vm in self.cloud.vms if vm.id == launch.machine_id)

    def leak(self, instance_type=None, **options):
        """A machine whose launch was closed as if it had none."""
        launch = self.launch(instance_type, **options)
        self.close(launch)
        return self.vm_of(launch)

    def close(self, launch):
        Launch.objects.filter(id=launch.id).update(closed_at=self.now)

    def stray(self, token=None):
        """A machine of this server's that the database has never heard of."""
        return self.cloud.add_machine(self.backend.ownership_tags(token or uuid4()))

    def add_disk(self, token):
        zone = self.cloud.zones(self.cloud.REGIONS[0])[0]
        return self.cloud.add_disk(zone, 100, token and self.backend.ownership_tags(token))

    def add_volume(self, name, **fields):
        project, usual = (
            self.account.project,
            {"status": "active", "region": self.cloud.REGIONS[0], "spec": {}},
        )
        return Volume.objects.create(
            project=project, account=self.account, user=project.owner, name=name, **usual | fields
        )

    def meanwhile(self, moment, action, write):
        """Write to the database, from within the test's transaction, while such a call is under way."""
        connection = connections["default"]

        def on_the_clouds_thread():
            connection.inc_thread_sharing()
            connections["default"] = connection
            try:
                write()
            finally:
                del connections["default"]
                connection.dec_thread_sharing()

        self.cloud.hook(moment, action, on_the_clouds_thread)
