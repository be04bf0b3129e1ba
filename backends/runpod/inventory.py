"""All in the account whose name is this server's."""

from collections.abc import Callable, Iterator, Sequence
from uuid import UUID

from backends.protocol import Inventory, Json, Resource, ResourceKind
from backends.runpod import logins, volumes
from backends.runpod.api import RunpodApi
from backends.runpod.pods import STOPPED
from backends.runpod.tickets import REGION_VARIABLE

TokenReader = Callable[[str], UUID | None]


def take_inventory(api: RunpodApi, token_in: TokenReader) -> Inventory:
    found = [*_machines(api, token_in), *_volumes(api, token_in), *_logins(api, token_in)]
    return Inventory([resource for resource in found if resource.token])


def remove(api: RunpodApi, resource: Resource) -> None:
    if resource.kind is ResourceKind.LOGIN:
        api.delete(f"/registries/{resource.id}")
    elif any(cluster["id"] == resource.id for cluster in api.every("/clusters", "clusters")):
        api.delete(f"/clusters/{resource.id}")
    else:
        api.delete(f"/pods/{resource.id}")


def _machines(api: RunpodApi, token_in: TokenReader) -> Iterator[Resource]:
    members: dict[str, list[Json]] = {}
    for pod in api.every("/pods", "pods", includeClusterPods="true"):
        if pod["status"] == "TERMINATED":
            continue
        if pod.get("cluster"):
            members.setdefault(pod["cluster"]["id"], []).append(pod)
        else:
            yield _machine(pod, token_in(pod["name"]), _type_of(pod), [pod])
    for cluster in api.every("/clusters", "clusters"):
        token, instance_type = token_in(cluster["name"]), cluster["compute"]["gpuTypeId"]
        yield _machine(cluster, token, instance_type, members.get(cluster["id"], ()))


def _machine(thing: Json, token: UUID | None, instance_type: str | None, pods: Sequence[Json]) -> Resource:
    ordered = (pod["env"].get(REGION_VARIABLE) for pod in pods if pod["env"])
    region = next(ordered, None) or thing.get("dataCenterId") or ""
    billed = [pod for pod in pods if pod["status"] not in STOPPED]
    return Resource(
        ResourceKind.MACHINE,
        thing["id"],
        region,
        None,
        token,
        instance_type,
        is_stopped=bool(pods) and not billed,
        price=sum(pod["cost"] for pod in billed) or None,
    )


def _type_of(pod: Json) -> str | None:
    if cpu := pod.get("cpu"):
        return f"{cpu['id']}-{cpu['vcpuCount']}-{cpu['memory']}"
    return (pod.get("gpu") or {}).get("id")


def _volumes(api: RunpodApi, token_in: TokenReader) -> Iterator[Resource]:
    for volume in volumes.every_volume(api):
        disk, token = volumes.as_disk(volume), token_in(volume["name"])
        yield Resource(ResourceKind.VOLUME, disk.id, disk.region, None, token, price=disk.price)


def _logins(api: RunpodApi, token_in: TokenReader) -> Iterator[Resource]:
    for login in logins.every_login(api):
        name = login["name"]
        yield Resource(ResourceKind.LOGIN, login["id"], logins.region_in(name), None, token_in(name), price=0)
