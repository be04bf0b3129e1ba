"""From an order to a pod's manifest, and to its pull secret."""

import base64
import json
from collections.abc import Iterator, Mapping

from backends.boot import container_script
from backends.kubernetes.gpus import RESOURCES
from backends.kubernetes.labels import APPLICATION, NAME_ANNOTATION
from backends.names import DOCKER_HUB, registry_of
from backends.protocol import Container, Json, Order, RegistryLogin

CONTAINER = "main"
SSH_PORT = 22
GATE = {"name": "dstackd/pull-secret"}  # The pod is not scheduled until that exists.
TYPE_ANNOTATION = "dstackd-instance-type"

_NAMES_OF_HUB = (DOCKER_HUB, "index.docker.io", "registry-1.docker.io")


def job_pod(name: str, order: Order, ownership: Mapping[str, str]) -> Json:
    assert order.container is not None
    container, gpus = order.container, order.offer.hardware.gpus
    volumes, mounts = _volumes(container)
    main = sshd_container(container.image, container_script(order.public_key, port=SSH_PORT))
    main |= {"resources": _resources(order, container), "volumeMounts": mounts}
    if container.is_privileged:
        main["securityContext"]["privileged"] = True
    if not gpus:  # CUDA's images ask NVIDIA's runtime for all of the node's.
        main["env"] = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    taints = {*order.details["taints"], *(RESOURCES[gpu.vendor] for gpu in gpus)}
    spec = pod_spec(main) | {
        "restartPolicy": "Never",
        "nodeSelector": order.details["selector"],
        "tolerations": [{"key": key, "operator": "Exists"} for key in sorted(taints)],
        "volumes": volumes,
    }
    if container.login:
        spec |= {"imagePullSecrets": [{"name": name}], "schedulingGates": [GATE]}
    metadata = {
        "name": name,
        "labels": {**order.tags, APPLICATION: "dstackd-job", **ownership},
        "annotations": {
            NAME_ANNOTATION: order.name,
            TYPE_ANNOTATION: order.offer.instance_type,
            "karpenter.sh/do-not-disrupt": "true",
        },
    }
    return {"metadata": metadata, "spec": spec}


def sshd_container(image: str, script: str) -> Json:
    return {
        "name": CONTAINER,
        "image": image,
        "command": ["/bin/sh", "-c", script.replace("$", "$$")],  # The kubelet expands `$(...)` and `$$`.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        # sshd needs both, and CRI-O grants neither unasked.
        "securityContext": {
            "runAsUser": 0,
            "runAsGroup": 0,
            "capabilities": {"add": ["SYS_CHROOT", "AUDIT_WRITE"]},
        },
    }


def pod_spec(container: Json) -> Json:
    return {
        "containers": [container],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 2,  # The job has been stopped by then, in its own time.
    }


def docker_config(image: str, login: RegistryLogin) -> str:
    if (host := registry_of(image)) in _NAMES_OF_HUB:
        host = "https://index.docker.io/v1/"
    auth = base64.b64encode(f"{login.username}:{login.password}".encode()).decode()
    return json.dumps({"auths": {host: {"auth": auth}}})


def pull_secret(pod: Json, config: str) -> Json:
    """The pod owns it, so the cluster deletes it with the pod."""
    name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}
    return {
        "metadata": {"name": name, "labels": pod["metadata"]["labels"], "ownerReferences": [owner]},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": config},
    }


def _resources(order: Order, container: Container) -> Json:
    hardware, limits = order.offer.hardware, container.limits
    gpus = {RESOURCES[gpu.vendor]: str(len(hardware.gpus)) for gpu in hardware.gpus}
    amounts = {
        "cpu": (hardware.cpus, limits.cpus, ""),
        "memory": (hardware.memory_mib, limits.memory_mib, "Mi"),
        "ephemeral-storage": (hardware.disk_mib, limits.disk_mib, "Mi"),
    }
    requested = {name: f"{least}{unit}" for name, (least, _, unit) in amounts.items()}
    limited = {name: f"{max(least, most)}{unit}" for name, (least, most, unit) in amounts.items() if most}
    return {"requests": requested | gpus, "limits": limited | gpus}


def _volumes(container: Container) -> tuple[list[Json], list[Json]]:
    """A claim that is mounted twice must be one volume, or the pod never starts."""
    names: dict[str, str] = {}
    volumes, mounts = [], []
    for path, source in _sources(container):
        if (key := json.dumps(source)) not in names:
            names[key] = f"volume-{len(names)}"
            volumes.append({"name": names[key], **source})
        mounts.append({"name": names[key], "mountPath": path, "readOnly": path in container.read_only_paths})
    return volumes, mounts


def _sources(container: Container) -> Iterator[tuple[str, Json]]:
    if container.shm_mib:
        yield "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": f"{container.shm_mib}Mi"}}
    for path, claim in container.volumes.items():
        yield path, {"persistentVolumeClaim": {"claimName": claim}}
    for path, on_host in container.host_paths.items():
        yield path, {"hostPath": {"path": on_host, "type": "DirectoryOrCreate"}}
