from fleets.link.channel import Channel
from fleets.link.local_channel import LocalChannel
from fleets.models import Instance
from fleets.statuses import InstanceStatus

MAX_PREDECESSORS = 10


def channel_to(instance: Instance, *, by_fallback: bool) -> Channel:
    if instance.local_machine_id is not None:
        return LocalChannel(instance.id)
    from fleets.ssh.channel import SshChannel  # It loads asyncssh, which takes long.

    route = (by_fallback and instance.fallback_route) or instance.route
    return SshChannel(
        instance.id,
        route,
        instance.host_keys,
        errand=_errand(instance),
        is_booting=instance.status == InstanceStatus.PROVISIONING,
    )


def _errand(instance: Instance) -> list[str]:
    if instance.offer is not None:
        return ["serve"]
    if instance.status == InstanceStatus.TERMINATING:
        return ["remove"]
    earlier = Instance.objects.filter(address=instance.address, status=InstanceStatus.TERMINATED)
    ids = earlier.order_by("-finished_at").values_list("id", flat=True)[:MAX_PREDECESSORS]
    return ["serve", *map(str, ids)]
