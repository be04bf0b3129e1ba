"""A namespace and nodes of its own, with what a scheduler, kubelets and controllers would do to them."""

import base64
import json
import re
from datetime import UTC, datetime
from secrets import token_hex

from backends.kubernetes.amounts import thousandths
from tests.standins.clouds.base import Vm
from tests.standins.clouds.kubernetes import nodes
from tests.standins.clouds.kubernetes.control_plane import documented_manifests

REGION_LABEL = "stand-in/region"


class Region:
    def __init__(self, plane, name, address):
        self.plane, self.name, self.address = plane, name, address
        self.namespace = f"{name}-{token_hex(4)}"
        self.selector = f"labelSelector={REGION_LABEL}%3D{self.namespace}"
        self._placed = {}  # The pods that hold a part of a node, by name.
        plane.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.namespace}})
        self.call("POST", "serviceaccounts", {"metadata": {"name": "default"}})
        for kind in ("Role", "RoleBinding"):
            plane.apply(documented_manifests()[kind], self.namespace)

    def call(self, method, path, body=None):
        """As the cluster's admin, within the namespace."""
        group = "apis/apps/v1" if path.startswith("deployments") else "api/v1"
        return self.plane.call(method, f"/{group}/namespaces/{self.namespace}/{path}", body)

    def add_node(self, kind, *, labels=None, **fields):
        """Return its name."""
        name, labels = f"{kind}-{token_hex(4)}", {REGION_LABEL: self.namespace, **(labels or {})}
        self.plane.call(
            "POST", "/api/v1/nodes", nodes.node(name, kind, self.address, labels=labels, **fields)
        )
        return name

    def remove_nodes(self):
        self.plane.call("DELETE", f"/api/v1/nodes?{self.selector}")

    def clear(self):
        self.remove_nodes()
        self.call("DELETE", "pods?gracePeriodSeconds=0")

    def vm_of(self, pod):
        metadata, (container,) = pod["metadata"], pod["spec"]["containers"]
        requests = container["resources"].get("requests", {})
        volumes = {it["name"]: it for it in pod["spec"].get("volumes", ())}
        mounts = {it["mountPath"]: volumes[it["name"]] for it in container.get("volumeMounts", ())}
        assert container["command"][:2] == ["/bin/sh", "-c"]
        return Vm(
            metadata["name"],
            self.name,
            None,
            pod["spec"].get("nodeSelector", {}).get(nodes.TYPE_LABEL, ""),
            False,
            metadata.get("labels", {}),
            container["command"][2].replace("$$", "$"),
            thousandths(requests.get("ephemeral-storage", "0")) // 1000 // 2**30,
            name=metadata["name"],
            image=container["image"],
            environment={it["name"]: it["value"] for it in container.get("env", ())},
            network="private",
            volumes={
                it["persistentVolumeClaim"]["claimName"]: at
                for at, it in mounts.items()
                if "persistentVolumeClaim" in it
            },
            host_paths={at: it["hostPath"]["path"] for at, it in mounts.items() if "hostPath" in it},
        )

    def login_for(self, pod):
        image = pod["spec"]["containers"][0]["image"]
        registry = (
            named[1] if (named := re.match(r"([^/]+[.:][^/]+)/", image)) else "https://index.docker.io/v1/"
        )
        for reference in pod["spec"].get("imagePullSecrets", ()):
            auths = json.loads(self.secret(reference["name"])[".dockerconfigjson"])["auths"]
            return tuple(base64.b64decode(auths[registry]["auth"]).decode().split(":", 1))
        return None

    def secret(self, name):
        data = self.call("GET", f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def place(self, pod):
        """Bind it to a node, or mark it unschedulable. Say which."""
        name = pod["metadata"]["name"]
        claims = (
            it["persistentVolumeClaim"]["claimName"]
            for it in pod["spec"].get("volumes", ())
            if "persistentVolumeClaim" in it
        )
        candidates = self.plane.call("GET", f"/api/v1/nodes?{self.selector}")["items"]
        node, why = nodes.schedule(pod, candidates, self._placed.values())
        for claim in claims:
            if self.call("GET", f"persistentvolumeclaims/{claim}") is None:
                node, why = (
                    None,
                    f'0/{len(candidates)} nodes are available: persistentvolumeclaim "{claim}" not found.',
                )
        if node is None:
            self.refuse_place(name, why)
            return False
        pod["spec"]["nodeName"] = node["metadata"]["name"]
        self.call(
            "POST",
            f"pods/{name}/binding",
            {"metadata": {"name": name}, "target": {"name": pod["spec"]["nodeName"]}},
        )
        self._placed[name] = pod
        return True

    def refuse_place(self, name, why):
        refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": why}
        self.report(name, conditions=[refusal])

    def report_container(self, name, phase, state, **status):
        container = {"name": self._placed[name]["spec"]["containers"][0]["name"], "state": state}
        started = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        self.report(name, phase=phase, containerStatuses=[container], startTime=started, **status)

    def report(self, name, **status):
        self.call("PATCH", f"pods/{name}/status", {"status": status})
        if status.get("phase") == "Failed":
            self._placed.pop(name, None)

    def remove_pod(self, name):
        """And what it owns, as the garbage collector would."""
        self.call("DELETE", f"pods/{name}?gracePeriodSeconds=0")
        self._placed.pop(name, None)
        for secret in self.pull_secrets():
            if any(owner["name"] == name for owner in secret.get("ownerReferences", ())):
                self.call("DELETE", f"secrets/{secret['name']}")

    def pull_secrets(self):
        found = self.call("GET", "secrets?fieldSelector=type%3Dkubernetes.io/dockerconfigjson")
        return [secret["metadata"] for secret in found["items"]]
