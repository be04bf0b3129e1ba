"""What in the account carries this server's id."""

from collections.abc import Iterator
from contextlib import suppress
from uuid import UUID

from backends.aws.addresses import ADDRESS_PRICE, describe_addresses, release_address
from backends.aws.api import Api
from backends.aws.balancers import balancers_in, delete_balancer
from backends.aws.machines import describe_instances, end_instance, is_ending, state_of
from backends.aws.regions import enabled_regions, used_regions
from backends.aws.tags import owned_by, token_of
from backends.aws.volumes import describe_volumes, to_disk
from backends.errors import BackendError, Fatal, NotAllowed
from backends.protocol import Inventory, MachineState, Resource, ResourceKind
from backends.side_by_side import Answers, ask_each


def take_inventory(api: Api, server_id: UUID) -> Inventory:
    """Of every region of the account, as one that has left the configuration may still hold something."""
    used = regions = used_regions(api)
    with suppress(BackendError):
        regions = list(dict.fromkeys([*used, *enabled_regions(api)]))
    answers = ask_each(regions, lambda region: list(_resources_in(api, server_id, region)))
    # Many accounts forbid the regions that they do not use.
    errors = {it: why for it, why in answers.errors.items() if it in used or not isinstance(why, NotAllowed)}
    Answers(answers.results, errors).require_any()
    # Apart, so that a refusal to list these hides no machine.
    balancers = ask_each(answers.results, lambda region: list(balancers_in(api, server_id, region)))
    return Inventory(
        [resource for each in (answers, balancers) for found in each.results.values() for resource in found],
        {region: str(error) for region, error in {**errors, **balancers.errors}.items()},
    )


def _resources_in(api: Api, server_id: UUID, region: str) -> Iterator[Resource]:
    ours = owned_by(server_id)
    for instance in describe_instances(api, region, ours):
        if not is_ending(instance):
            yield Resource(
                ResourceKind.MACHINE,
                instance["InstanceId"],
                region,
                instance["Placement"]["AvailabilityZone"],
                token_of(instance),
                instance_type=instance["InstanceType"],
                spot=instance.get("InstanceLifecycle") == "spot",
                is_stopped=state_of(instance) is MachineState.STOPPED,
            )
    for address in describe_addresses(api, region, ours):
        token = token_of(address)
        yield Resource(
            ResourceKind.ADDRESS, address["AllocationId"], region, None, token, price=ADDRESS_PRICE
        )
    for volume in describe_volumes(api, region, ours):
        ends_with_machine = any(it.get("DeleteOnTermination") for it in volume.get("Attachments", ()))
        if not ends_with_machine and volume["State"] != "deleting":
            disk = to_disk(volume, region)
            yield Resource(
                ResourceKind.VOLUME, disk.id, region, disk.zone, token_of(volume), price=disk.price
            )


def remove(api: Api, server_id: UUID, resource: Resource) -> None:
    """It looks again first, as somebody may have taken the tag off to keep the thing."""
    region, ours = resource.region, owned_by(server_id)
    if resource.kind is ResourceKind.MACHINE:
        for instance in describe_instances(api, region, ours | {"instance-id": resource.id}):
            if not is_ending(instance):
                end_instance(api, region, instance["InstanceId"])
    elif resource.kind is ResourceKind.ADDRESS:
        for address in describe_addresses(api, region, ours | {"allocation-id": resource.id}):
            release_address(api, region, address)
    elif resource.kind is ResourceKind.BALANCER:
        delete_balancer(api, server_id, region, resource.id)
    else:
        raise Fatal(f"The volume {resource.id} may hold data, so it is not removed. Delete it in AWS.")
