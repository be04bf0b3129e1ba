"""What a host of one's own costs. A cloud machine has its provider's price."""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from uuid import UUID

from django.dispatch import Signal
from django.utils import timezone

from dstackd.core.access import projects_of
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.errors import Forbidden, Refused
from dstackd.core.models import Project, ProjectRole, User
from dstackd.core.nudges import Task
from dstackd.core.text import quoted
from fleets.lookups import find_instances
from fleets.models import Instance, PriceChange

MAX_HOURLY_PRICE = 100_000

# Sent with `changes`, the locked `instances` at their new price, and `now`. Higher apps reprice their work.
repricing = Signal()


def set_hourly_price(project: Project, instance_ids: Collection[UUID], price: float, *, actor: User) -> None:
    """From now on each of the hosts costs `price` dollars an hour, as a whole. All of them or none."""
    if not projects_of(actor, ProjectRole.ADMIN).filter(id=project.id).exists():
        raise Forbidden(f"This takes the role '{ProjectRole.ADMIN}' in project '{project}'.")
    price = float(price)
    if not 0 <= price <= MAX_HOURLY_PRICE:
        raise Refused(f"A host cannot cost {price:g} an hour. Give 0 to {MAX_HOURLY_PRICE:,} dollars.")
    with atomic_changes(actor) as changes:
        hosts = _lock_hosts(project, instance_ids)
        now = timezone.now()  # Under the locks, so that a host's changes are in the order of their times.
        if changed := [host for host in hosts if host.hourly_price != price]:
            for host in changed:
                _change_price(changes, host, price, now)
            repricing.send(Instance, changes=changes, instances=changed, now=now)
            changes.nudge(Task.PROCESS_DOMAIN, project.id)  # It may now be within a run's `max_price`.


def _lock_hosts(project: Project, instance_ids: Collection[UUID]) -> list[Instance]:
    hosts = find_instances(project.instances.locked(), project, instance_ids)
    if rented := sorted(host.name for host in hosts if host.is_cloud):
        raise Refused(f"The price of {quoted(rented)} is set by its cloud. Choose only SSH hosts.")
    return hosts


def _change_price(changes: Changes, host: Instance, price: float, now: datetime) -> None:
    changes.record(f"Instance's price changed from ${host.hourly_price:g} to ${price:g} an hour", host)
    changes.create(PriceChange(instance=host, since=now, price=price))
    if offer := host.offer:
        changes.update(host, offer_data=Instance.dump_offer(replace(offer, price=price)))
