"""Trying a cluster without creating anything."""

from collections.abc import Iterator
from functools import partial

from backends.errors import Fatal, NotAllowed
from backends.kubernetes.claims import CLAIMS
from backends.kubernetes.cluster import Cluster
from backends.kubernetes.jump import JumpPod
from backends.kubernetes.listings import list_offers
from backends.offers import Availability
from backends.protocol import Finding

IN_CLUSTER = {"nodes": ("list",), "pods": ("list",)}
IN_NAMESPACE = {
    "namespaces": ("get",),
    "pods": ("get", "create", "update", "delete"),
    "secrets": ("get", "create", "delete"),
    "services": ("get", "create"),
    "deployments": ("get", "create", "update"),
    CLAIMS: ("get", "list", "create", "delete"),
    "events": ("list",),
}


def check(cluster: Cluster, jump: JumpPod) -> str:
    """Return the namespace's id."""
    _try_permissions(cluster)
    namespace = cluster.read_namespace()
    _try_admission(cluster, jump)
    return str(namespace["metadata"]["uid"])


def diagnose(cluster: Cluster, jump: JumpPod) -> Iterator[Finding]:
    suffix = f" in {cluster.region}" if cluster.region else ""
    yield (signed_in := Finding.of(f"credentials{suffix}", partial(_sign_in, cluster)))
    if signed_in.is_ok:
        yield Finding.of(f"permissions{suffix}", partial(_try_permissions, cluster))
        yield Finding.of(f"namespace{suffix}", partial(_try_admission, cluster, jump))
        yield Finding.of(f"nodes{suffix}", partial(_try_nodes, cluster))
        yield Finding.of(f"jump pod{suffix}", partial(_try_jump, cluster, jump))


def _sign_in(cluster: Cluster) -> str:
    _may(cluster, "list", "nodes", "")  # Anybody may read the version, but only a user may ask this.
    return f"Signed in to {cluster.api.title}, at {cluster.api.call('GET', '/version').get('gitVersion')}."


def _try_permissions(cluster: Cluster) -> str:
    gaps = []
    for namespace, needed in (("", IN_CLUSTER), (cluster.namespace, IN_NAMESPACE)):
        pairs = ((verb, resource) for resource, verbs in needed.items() for verb in verbs)
        if lacking := [" ".join(pair) for pair in pairs if not _may(cluster, *pair, namespace)]:
            scope = f"in the namespace '{namespace}'" if namespace else "across the cluster"
            gaps.append(f"{scope}: {', '.join(lacking)}")
    if gaps:
        hint = "" if cluster.region else " Without `contexts`, the backend's `namespace` says which is used."
        raise NotAllowed(f"The user of {cluster.api.title} lacks permissions {'; and '.join(gaps)}.{hint}")
    return "All are granted."


def _may(cluster: Cluster, verb: str, resource: str, namespace: str) -> bool:
    wanted = {
        "verb": verb,
        "group": "apps" if resource == "deployments" else "",
        "resource": resource,
        "namespace": namespace,
        "name": namespace if resource == "namespaces" else "",
    }
    path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
    review = cluster.api.call("POST", path, {"spec": {"resourceAttributes": wanted}})
    return bool(review.get("status", {}).get("allowed"))


def _try_admission(cluster: Cluster, jump: JumpPod) -> str:
    """A policy may refuse a pod that runs as root, as all of this server's do."""
    jump.rehearse()
    return f"'{cluster.namespace}' admits pods that run as root, and a node port."


def _try_nodes(cluster: Cluster) -> str:
    if not (listings := list_offers(cluster)):
        raise Fatal(
            "No node takes jobs. One must run Linux, be ready and uncordoned, have no taints but the GPUs' "
            "own, and have 1 CPU and 1 GB of `ephemeral-storage` allocatable beside its daemons."
        )
    free = [it.offer.hardware for it in listings if it.availability is Availability.AVAILABLE]
    gpus = [gpu for hardware in free for gpu in hardware.gpus]
    if unknown := sum(not gpu.memory_mib for gpu in gpus):
        return f"{len(free)} have room. No label names {unknown} of their {len(gpus)} free GPUs."
    return f"{len(free)} have room, with {len(gpus)} free GPUs."


def _try_jump(cluster: Cluster, jump: JumpPod) -> str:
    if trouble := jump.trouble():
        raise Fatal(trouble)
    port = f"port {cluster.proxy_jump.port}" if cluster.proxy_jump.port else "the node ports"
    return f"The server must be able to reach {port} of {jump.hostname()}, which is not tried."
