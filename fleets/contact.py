"""Takes in what a host tells of itself: at set-up, at each reconnection, and whenever it changes."""

from collections.abc import Iterator
from datetime import datetime
from ipaddress import ip_network

from backends.boot import CONTAINER_USER
from backends.offers import Offer
from backends.types import BackendType
from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from fleets.decisions.blocks import why_not_equal
from fleets.decisions.hardware import as_advertised
from fleets.decisions.losses import decide_losses
from fleets.instances import become_idle, follow_requested_blocks, is_container, note_silence, wake_volumes
from fleets.link.reports import HostFacts
from fleets.models import FleetKind, Instance
from fleets.statuses import READY_STATUSES, Health, InstanceStatus


def note_contact(
    changes: Changes, instance: Instance, facts: HostFacts, host_keys: dict[str, str], *, now: datetime
) -> bool:
    """`instance` must be locked. Return False if it is not set up, and turns out not to be usable."""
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
    is_new = instance.status not in READY_STATUSES
    if is_container(instance):
        facts = _as_rented(facts)
    elif is_new and instance.is_cloud:
        misfits += _shortfalls(instance, facts)
    if is_new and (why := _as_twin(instance, twin) if twin else " ".join(misfits)):
        note_silence(changes, instance, f"Checking the host failed. {why}", now=now)
        return False

    before = _as_the_queue_sees(instance)
    if instance.silent_for is not None and not is_new:
        changes.record("Instance answers again", instance)
    changes.update(instance, silent_for=None, unreachable=False, status_message="")
    changes.update(
        instance, identity="" if twin else identity, internal_address=address or instance.internal_address
    )
    _note_facts(changes, instance, facts, now)
    _note_health(changes, instance, facts, misfits)
    if instance.status == InstanceStatus.PENDING:
        changes.transition(instance, InstanceStatus.PROVISIONING)
    if is_new and instance.is_cloud:
        changes.update(instance, encrypted_rental="")
        wake_volumes(changes, instance)
    if is_new:
        become_idle(changes, instance, now=now)
    follow_requested_blocks(changes, instance)
    if _as_the_queue_sees(instance) != before:  # Else a restart would set off a pass for every host.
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


def _as_the_queue_sees(instance: Instance) -> object:
    """Without its free disk, which is never quite the same, and is left to the sweep."""
    return instance.status, instance.trouble, instance.runs_containers


def _internal_address(instance: Instance, facts: HostFacts) -> str | None:
    if instance.is_cloud:  # The provider's word: the default route may be on a card that is for GPUs only.
        return instance.internal_address
    if not instance.network:
        return str(facts.addresses[0]) if facts.addresses else "127.0.0.1"
    network = ip_network(instance.network)
    return next((str(address) for address in facts.addresses if address in network), None)


def _as_rented(facts: HostFacts) -> HostFacts:
    """Its tools may be missing, or tell of its host's other GPUs: what they say stops no job."""
    health = Health.WARNING if facts.health is Health.FAILURE else facts.health
    return facts.model_copy(
        update={"gpus": [], "health": health, "runs_containers": False, "user": CONTAINER_USER}
    )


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
    # A cloud machine suited its fleet at its launch. If the fleet has changed since, it goes once it is idle.
    is_listed = not (instance.local_machine_id or instance.is_cloud)
    if is_listed and (why := why_not_equal(len(facts.gpus), instance.requested_blocks)):
        misfits.append(why)
    return misfits


def _shortfalls(instance: Instance, facts: HostFacts) -> Iterator[str]:
    """Where a new cloud machine is not what its offer promised to the runs that wait for it."""
    assert instance.offer is not None
    if instance.fleet.kind == FleetKind.GATEWAY:
        return
    if not facts.runs_containers:
        yield "Its Docker engine does not answer. The machine's console shows why the boot script failed."
    if len(facts.gpus) < (promised := len(instance.offer.hardware.gpus)):
        yield f"It shows {len(facts.gpus)} of its {promised} GPUs. Its image needs their driver."
    if facts.health is Health.FAILURE:
        yield f"It is unhealthy: {'; '.join(facts.problems[:3])}"


def _note_facts(changes: Changes, instance: Instance, facts: HostFacts, now: datetime) -> None:
    kind = "local" if instance.local_machine_id else "ssh"
    region = "local" if instance.local_machine_id else "remote"
    offer = Offer(BackendType.REMOTE, region, kind, as_advertised(facts.hardware), instance.hourly_price)
    before = instance.offer
    if instance.is_cloud and before is not None:
        # What is paid for. A host shows less memory and disk than that, and would not fit its own run.
        offer = before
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
