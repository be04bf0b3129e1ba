"""The one way in to a namespace's pods: an sshd behind a NodePort.

It is a Deployment, so the cluster replaces its pod. Its keys are in a Secret beside it and nowhere else, so
they outlast its pod and any change of the server's own key.
"""

import base64
import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from importlib.resources import files
from uuid import UUID

from backends.errors import Fatal, OverQuota
from backends.kubernetes.api import sentence
from backends.kubernetes.cluster import NODES, Cluster, condition
from backends.kubernetes.gpus import RESOURCES
from backends.kubernetes.labels import APPLICATION
from backends.kubernetes.manifests import SSH_PORT, pod_spec, sshd_container
from backends.kubernetes.states import trouble_of
from backends.protocol import Json, Jump
from dstackd.core.ssh_keys import generate_key_pair

# Alpine with OpenSSH, for x86 and Arm.
DEFAULT_IMAGE = (
    "testcontainers/sshd:1.3.0@sha256:c50c0f59554dcdb2d9e5e705112144428ae9d04ac0af6322b365a18e24213a6a"
)

_INSTANCE = "app.kubernetes.io/instance"
_DIGEST = "dstackd-digest"
# Without these it stays on a lost node for 5 minutes, and by then every job behind it has been given up.
_LEAVING_LOST_NODES = [
    {"key": f"node.kubernetes.io/{name}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}
    for name in ("not-ready", "unreachable")
]


class JumpPod:
    def __init__(self, cluster: Cluster, server_id: UUID) -> None:
        self._cluster, self._api, self._wanted = cluster, cluster.api, cluster.proxy_jump
        self.name = f"dstackd-{server_id.hex[:16]}-jump"
        # Projects that share the namespace may each have their own port.
        self._service_name = f"{self.name}-{self._wanted.port}" if self._wanted.port else self.name
        self._labels = {APPLICATION: "dstackd-jump", _INSTANCE: self.name}

    def provide(self) -> Jump | None:
        """Make whatever is missing or out of date. None until it takes connections."""
        keys = self._ensure("secrets", self.name, _new_keys)["data"]
        service = self._ensure("services", self._service_name, self._service)
        wanted = self._deployment(keys["authorized_keys"])
        deployment = self._ensure("deployments", self.name, lambda: wanted)
        if _digest_of(deployment) != _digest_of(wanted):
            replacement = wanted | {"metadata": self._metadata(self.name)}
            deployment = self._api.call("PUT", self._cluster.path("deployments", self.name), replacement)
        hostname, status = self.hostname(), deployment.get("status", {})
        is_current = status.get("observedGeneration") == deployment["metadata"]["generation"]
        if not (is_current and status.get("updatedReplicas") and status.get("readyReplicas")):
            return None
        port, key = service["spec"]["ports"][0]["nodePort"], base64.b64decode(keys["client_key"]).decode()
        return Jump(hostname, port, "root", key)

    def hostname(self) -> str:
        return self._wanted.hostname or self._cluster.memo.get("address", self._address_of_a_node)

    def trouble(self) -> str | None:
        """Why it will not come up."""
        deployment = self._api.get(self._cluster.path("deployments", self.name)) or {}
        causes = [sentence(it.get("message")) for it in [condition(deployment, "ReplicaFailure")] if it]
        for pod in self._api.items(self._cluster.path("pods"), labelSelector=f"{_INSTANCE}={self.name}"):
            is_replaced = "deletionTimestamp" in pod["metadata"] or pod["status"].get("phase") == "Failed"
            if not is_replaced and (found := trouble_of(pod, datetime.now(UTC))):
                causes.append(found[1])
        return f"The jump pod {self.name} does not start. {causes[0]}" if causes else None

    def rehearse(self) -> None:
        """Have the cluster admit its pod and its service, and make neither."""
        pod = self._pod()
        pod["metadata"]["generateName"] = f"{self.name}-"
        with suppress(OverQuota):  # That may pass.
            self._api.call("POST", self._cluster.path("pods"), pod, dryRun="All")
        if self._api.get(self._cluster.path("services", self._service_name)) is None:
            service = self._service() | {"metadata": self._metadata(self._service_name)}
            self._api.call("POST", self._cluster.path("services"), service, dryRun="All")

    def _pod(self) -> Json:
        script = files("backends.kubernetes").joinpath("jump.sh").read_text()
        container = sshd_container(self._wanted.image or DEFAULT_IMAGE, script) | {
            "resources": {
                "requests": {"cpu": "10m", "memory": "64Mi"},
                "limits": {"cpu": "2", "memory": "2Gi"},
            },
            "readinessProbe": {"tcpSocket": {"port": SSH_PORT}, "periodSeconds": 2},
            "volumeMounts": [{"name": "keys", "mountPath": "/keys", "readOnly": True}],
        }
        items = [{"key": name, "path": name} for name in ("host_key", "authorized_keys")]
        on_gpu_nodes = [{"key": key, "operator": "Exists"} for key in RESOURCES.values()]
        spec = pod_spec(container) | {
            "nodeSelector": {"kubernetes.io/os": "linux"},
            "tolerations": [*on_gpu_nodes, *_LEAVING_LOST_NODES],
            "volumes": [
                {"name": "keys", "secret": {"secretName": self.name, "items": items, "defaultMode": 0o400}}
            ],
        }
        return {"metadata": {"labels": self._labels}, "spec": spec}

    def _ensure(self, resource: str, name: str, build: Callable[[], Json]) -> Json:
        path = self._cluster.path(resource, name)
        if found := self._api.get(path):
            return found
        try:
            return self._api.create(
                self._cluster.path(resource), build() | {"metadata": self._metadata(name)}
            )
        except Fatal:  # Another worker may just have taken the port, for this very service.
            if found := self._api.get(path):
                return found
            raise

    def _metadata(self, name: str) -> Json:
        return {"name": name, "labels": self._labels}

    def _service(self) -> Json:
        port = {"port": SSH_PORT, "nodePort": self._wanted.port}
        return {"spec": {"type": "NodePort", "selector": self._labels, "ports": [port]}}

    def _deployment(self, authorized_keys: str) -> Json:
        template = self._pod()
        digest = hashlib.sha256(json.dumps([template, authorized_keys]).encode()).hexdigest()
        template["metadata"]["annotations"] = {_DIGEST: digest}
        selector = {"matchLabels": self._labels}
        # A rolling update would let the pod with the old keys answer meanwhile.
        return {
            "spec": {
                "replicas": 1,
                "strategy": {"type": "Recreate"},
                "selector": selector,
                "template": template,
            }
        }

    def _address_of_a_node(self) -> str:
        """Every node has the port open. The oldest is likeliest to stay."""
        addresses = [
            (
                it["type"] != "ExternalIP",
                ":" in it["address"],
                node["metadata"]["creationTimestamp"],
                it["address"],
            )
            for node in self._api.items(NODES)
            if condition(node, "Ready")
            for it in node["status"].get("addresses", ())
            if it["type"] in ("ExternalIP", "InternalIP")
        ]
        if not addresses:
            raise Fatal(f"No ready node of {self._api.title} has an address. Set `proxy_jump.hostname`.")
        return str(min(addresses)[-1])


def _new_keys() -> Json:
    client, host = generate_key_pair("dstackd"), generate_key_pair("jump")
    keys = {"client_key": client.private, "authorized_keys": f"{client.public}\n", "host_key": host.private}
    return {"stringData": keys}


def _digest_of(deployment: Json) -> object:
    return deployment["spec"]["template"]["metadata"].get("annotations", {}).get(_DIGEST)
