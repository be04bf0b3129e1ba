"""Takes in what a host tells of itself: at set-up, at each reconnection, and whenever it changes."""

from datetime import datetime
from ipaddress import ip_network

from backends.offers import Offer
from backends.types import BackendType
from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from fleets.decisions.blocks import why_not_equal
from fleets.decisions.hardware import as_advertised
from fleets.decisions.losses import decide_losses
from fleets.instances import follow_requested_blocks, note_silence
from fleets.link.reports import HostFacts
from fleets.models import Instance
from fleets.statuses import Health, InstanceStatus


def note_contact(
    changes: Changes, instance: Instance, facts: HostFacts, host_keys: dict[str, str], *, now: datetime
) -> bool:
    """`instance` must be locked. Return False if it is pending and the host turns out not to be usable."""
    changes.update(instance, host_keys=host_keys)
    # Machines cloned from one image may share a host key, and containers on one machine a boot id.
    identity = f"{facts.boot_id} {host_keys['host']}" if host_keys else ""
    twin = (
        Instance.objects.in_service()
        .filter(identity=identity)
        .exclude(identity="")
        .exclude(id=instance.id)
        .first()
    )
    address = _internal_address(instance, facts)
    misfits = _misfits(instance, facts, address)
    if instance.status == InstanceStatus.PENDING and (
        why := _as_twin(instance, twin) if twin else " ".join(misfits)
    ):
        note_silence(changes, instance, f"Checking the host failed. {why}", now=now)
        return False

    if instance.silent_for is not None and instance.status != InstanceStatus.PENDING:
        changes.record("Instance answers again", instance)
    changes.update(instance, silent_for=None, unreachable=False, status_message="")
    changes.update(
        instance, identity="" if twin else identity, internal_address=address or instance.internal_address
    )
    _note_facts(changes, instance, facts, now)
    _note_health(changes, instance, facts, misfits)
    if instance.status == InstanceStatus.PENDING:
        changes.transition(instance, InstanceStatus.PROVISIONING)
        changes.transition(instance, InstanceStatus.IDLE)
    follow_requested_blocks(changes, instance)
    changes.nudge(Task.PROCESS_DOMAIN, instance.project_id)
    return True


def note_route(changes: Changes, instance: Instance, *, is_fallback: bool) -> None:
    """Call after `note_contact`."""
    if is_fallback:
        message = "The keys that were applied last do not work, so the earlier ones are in use."
        changes.update(instance, status_message=message)
        changes.record(message, instance)
    else:
        changes.update(instance, encrypted_last_route=instance.encrypted_route)


def _internal_address(instance: Instance, facts: HostFacts) -> str | None:
    if not instance.network:
        return str(facts.addresses[0]) if facts.addresses else "127.0.0.1"
    network = ip_network(instance.network)
    return next((str(address) for address in facts.addresses if address in network), None)


def _as_twin(instance: Instance, twin: Instance) -> str:
    other = (
        f"instance '{twin}'" if twin.project_id == instance.project_id else "an instance of another project"
    )
    return f"It is the same machine as {other}, and a host can be in only one fleet, once."


def _misfits(instance: Instance, facts: HostFacts, address: str | None) -> list[str]:
    """Where the host is not as its fleet's file has it."""
    misfits = []
    if address is None:
        found = ", ".join(map(str, facts.addresses)) or "none"
        misfits.append(
            f"It has no address in {instance.network} (`network` or `internal_ip`), only: {found}."
        )
    if not instance.local_machine_id and (why := why_not_equal(len(facts.gpus), instance.requested_blocks)):
        misfits.append(why)
    return misfits


def _note_facts(changes: Changes, instance: Instance, facts: HostFacts, now: datetime) -> None:
    kind = "local" if instance.local_machine_id else "ssh"
    region = "local" if instance.local_machine_id else "remote"
    offer, before = Offer(BackendType.REMOTE, region, kind, as_advertised(facts.hardware)), instance.offer
    if before is not None and before.hardware.gpus != offer.hardware.gpus:
        changes.record(
            f"Instance's GPUs changed from {len(before.hardware.gpus)} to {len(facts.gpus)}", instance
        )
        changes.update(instance, awaits_split=True)
    changes.update(
        instance,
        offer_data=Instance.dump_offer(offer),
        gpu_driver=facts.gpu_driver or "",
        runs_containers=facts.runs_containers,
        user=facts.user,
        told_at=now,
    )


def _note_health(changes: Changes, instance: Instance, facts: HostFacts, misfits: list[str]) -> None:
    gpus, has_engine = len(facts.gpus), facts.runs_containers
    losses = decide_losses(
        gpus=gpus,
        had_gpus=instance.had_gpus,
        has_engine=has_engine,
        had_engine=instance.had_engine and not instance.local_machine_id,  # There, containers are an extra.
    )
    failures = [*losses, *misfits]
    health, problems = Health.FAILURE if failures else facts.health, [*facts.problems, *failures]
    if (health, problems) != (instance.health, instance.problems):
        changes.record(" ".join([f"Instance's health is now: {health}.", *problems]), instance)
    changes.update(
        instance,
        health=health,
        problems=problems,
        had_gpus=max(instance.had_gpus, gpus),
        had_engine=instance.had_engine or has_engine,
    )
