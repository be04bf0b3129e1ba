"""Machines, jobs and volumes of the past, in hours from `START`, and the sweep that records them."""

from datetime import UTC, datetime, timedelta

from dstackd.usage.ledger import SETTLING_TIME, catch_up
from fleets.models import Fleet, PriceChange
from fleets.models.volumes import Volume
from runs.models import Run
from tests.support.estate import BARE_FLEET, hardware
from tests.support.history import past_instance, past_run, save

START = datetime(2024, 2, 29, 20, tzinfo=UTC)  # Four hours before a month's end.


def at(hours):
    return None if hours is None else START + timedelta(hours=hours)


def record(hours):
    catch_up(now=at(hours) + SETTLING_TIME)


def machine(project, start, end=None, *, kind="ssh", price=0.0, gpus=4, blocks=None):
    fleet = Fleet.objects.create(
        project=project, name=f"f{Fleet.objects.count()}", kind=kind, spec=BARE_FLEET
    )
    instance = past_instance(fleet, 0, hardware(gpus=gpus), at(start), at(end), price=price, blocks=blocks)
    save(instance, *[PriceChange(instance=instance, since=at(start), price=price)] * (kind == "ssh"))
    return instance


def job(instance, blocks, user, start, end=None):
    rows = past_run(instance, blocks, user, f"r{Run.objects.count()}", at(start), at(end))
    save(*rows)
    return rows[0]


def volume(account, start, end=None, *, price):
    project, name = account.project, f"v{Volume.objects.count()}"
    fields = {"price": price, "created_at": at(start), "deleted_at": at(end), "spec": {}}
    return Volume.objects.create(project=project, account=account, user=project.owner, name=name, **fields)
