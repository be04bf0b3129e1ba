"""Volumes, as persistent volume claims."""

import re
from collections.abc import Mapping

from backends.capabilities import Disk, DiskOrder, DiskState
from backends.errors import Fatal
from backends.kubernetes.amounts import thousandths
from backends.kubernetes.cluster import Cluster
from backends.kubernetes.labels import APPLICATION, NAME_ANNOTATION
from backends.protocol import Json

CLAIMS = "persistentvolumeclaims"


def create_claim(cluster: Cluster, name: str, order: DiskOrder, ownership: Mapping[str, str]) -> Disk:
    metadata = {
        "name": name,
        "labels": {**order.tags, APPLICATION: "dstackd-volume", **ownership},
        "annotations": {NAME_ANNOTATION: order.name},
    }
    spec = {
        "accessModes": order.options.get("access_modes") or ["ReadWriteOnce"],
        "storageClassName": order.options.get("storage_class_name"),
        "resources": {"requests": {"storage": f"{order.size_gb}Gi"}},
    }
    return _disk(cluster, cluster.api.create(cluster.path(CLAIMS), {"metadata": metadata, "spec": spec}))


def find_claim(cluster: Cluster, name: str) -> Disk | None:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", name):
        raise Fatal(
            f"'{name[:100]}' cannot be the name of a claim. Use lower-case letters, digits, '-' and '.'."
        )
    claim = cluster.api.get(cluster.path(CLAIMS, name))
    return None if claim is None else _disk(cluster, claim)


def _disk(cluster: Cluster, claim: Json) -> Disk:
    """One that is pending is ready, since most storage classes bind a claim only for its first pod."""
    spec, status = claim["spec"], claim.get("status", {})
    state, message = DiskState.READY, ""
    if "deletionTimestamp" in claim["metadata"]:
        state = DiskState.LEAVING
    elif status.get("phase") == "Lost":
        state, message = DiskState.FAILED, "The claim has lost its persistent volume."
    size = thousandths((status.get("capacity") or spec["resources"]["requests"])["storage"]) // 1000
    return Disk(
        claim["metadata"]["name"],
        cluster.region,
        zone="",
        size_gb=-(-size // 2**30),
        state=state,
        message=message,
        is_shared=not {"ReadWriteMany", "ReadOnlyMany"}.isdisjoint(spec["accessModes"]),
    )
