"""The pods and claims that carry this server's id."""

from collections.abc import Iterator
from datetime import UTC, datetime
from uuid import UUID

from backends.kubernetes.claims import CLAIMS
from backends.kubernetes.cluster import Cluster
from backends.kubernetes.labels import token_of
from backends.kubernetes.manifests import TYPE_ANNOTATION
from backends.kubernetes.states import trouble_of
from backends.protocol import SERVER_TAG, Json, Resource, ResourceKind


def list_resources(cluster: Cluster, server_id: UUID) -> list[Resource]:
    def own(resource: str) -> Iterator[Json]:
        found = cluster.api.items(cluster.path(resource), labelSelector=f"{SERVER_TAG}={server_id.hex}")
        return (item for item in found if "deletionTimestamp" not in item["metadata"])

    machines = [
        Resource(
            ResourceKind.MACHINE,
            pod["metadata"]["name"],
            cluster.region,
            None,
            token_of(pod),
            instance_type=pod["metadata"].get("annotations", {}).get(TYPE_ANNOTATION),
            is_stopped=trouble_of(pod, datetime.now(UTC)) is not None,
        )
        for pod in own("pods")
    ]
    return machines + [
        Resource(ResourceKind.VOLUME, claim["metadata"]["name"], cluster.region, None, token_of(claim))
        for claim in own(CLAIMS)
    ]
