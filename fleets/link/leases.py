"""Which link speaks to which instance. A lease's epoch lets the agent refuse every earlier holder."""

from datetime import timedelta
from uuid import UUID

from django.db import transaction
from django.db.models import F
from django.db.models.functions import Now

from fleets.models import Instance, Link
from fleets.models.machines import InstanceQuerySet

FORGOTTEN_AFTER = timedelta(hours=1)


class Leases:
    def __init__(self, link_id: UUID, local_machine_id: UUID | None) -> None:
        self._link_id = link_id
        self._local_machine_id = local_machine_id

    @property
    def instances(self) -> InstanceQuerySet:
        return Instance.objects.in_service().filter(link_id=self._link_id)

    @transaction.atomic
    def renew(self) -> dict[UUID, int]:
        """Show that this link lives, take over what nobody holds, and return the epochs by instance."""
        if not Link.objects.filter(id=self._link_id).update(seen_at=Now()):
            Link.objects.filter(seen_at__lt=Now() - FORGOTTEN_AFTER).delete()
            Link.objects.create(id=self._link_id, seen_at=Now())
        if self._local_machine_id is not None:
            free = Instance.objects.in_service().unlinked().filter(local_machine_id=self._local_machine_id)
            for instance_id, epoch in free.values_list("id", "link_epoch"):
                # Of links that race for an instance, the first raises the epoch and the others miss.
                taken = Instance.objects.filter(id=instance_id, link_epoch=epoch)
                taken.update(link_id=self._link_id, link_epoch=F("link_epoch") + 1)
        return dict(self.instances.values_list("id", "link_epoch"))

    def raise_epoch(self, instance_id: UUID, epoch: int) -> bool:
        """Say whether this link still holds the lease, now at `epoch`."""
        return bool(self.instances.filter(id=instance_id).update(link_epoch=epoch))

    def give_up(self) -> None:
        Link.objects.filter(id=self._link_id).delete()


def forget_all_links() -> None:
    """For a server that knows itself to be alone, and so need not wait for its predecessor's leases."""
    Link.objects.all().delete()
