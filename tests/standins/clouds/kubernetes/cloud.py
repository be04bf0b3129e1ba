"""Two clusters: a proxy before the real API server, which shows each its own nodes and injects faults."""

import base64
import json
import re
from random import SystemRandom
from secrets import token_hex
from urllib.parse import urlsplit

import yaml

from backends.kubernetes.manifests import TYPE_ANNOTATION
from tests.standins.clouds.base import HttpCloud, Response, name_for
from tests.standins.clouds.kubernetes import nodes
from tests.standins.clouds.kubernetes.control_plane import ACCOUNT, control_plane
from tests.standins.clouds.kubernetes.jump import JumpController, pull_failure
from tests.standins.clouds.kubernetes.region import Region

_ACTIONS = {
    r"POST .*/pods": "launch",
    r"GET .*/pods/[^/]+": "find",
    r"DELETE .*/pods/[^/]+": "terminate",
    r"GET .*\?.*labelSelector=dstackd-server.*": "list",
    r"POST .*/persistentvolumeclaims": "create_volume",
    r"DELETE .*/persistentvolumeclaims/[^/]+": "delete_volume",
}
_REFUSALS = {
    "quota": (
        403,
        "Forbidden",
        'pods "x" is forbidden: exceeded quota: team, requested: pods=1, used: pods=9, limited: pods=9',
    ),
    "auth": (
        403,
        "Forbidden",
        f'pods is forbidden: User "{ACCOUNT}" cannot create resource "pods" in API group ""',
    ),
    "throttled": (429, "TooManyRequests", "Too many requests, please try again later."),
    "fatal": (400, "BadRequest", 'admission webhook "policy.example.com" denied the request'),
    "server_error": (500, "InternalError", "etcdserver: request timed out"),
}
_FULL = "0/3 nodes are available: 3 Insufficient cpu."


class KubernetesCloud(HttpCloud):
    TYPE = "kubernetes"
    REGIONS = ("east", "west")
    SMALL, GPU, BIG = nodes.SMALL, nodes.GPU, nodes.BIG

    def __init__(self, hosts=None):
        self.plane = control_plane()
        super().__init__(hosts, tls=self.plane.serving_tls)
        self.page_size = None  # In place of the one that is asked for.
        self.regions = {name: Region(self.plane, name, _loopback_address()) for name in self.REGIONS}
        self.jumps = {name: JumpController(region, self.hosts) for name, region in self.regions.items()}
        for region in self.regions.values():
            for kind in (self.SMALL, *[self.GPU] * 5, *[self.BIG] * 2):
                region.add_node(kind)
            self.plane.wait_until_allowed("create", "pods", region.namespace)

    def __exit__(self, *_):
        super().__exit__()
        for name, region in self.regions.items():
            self.jumps[name].close_port()
            region.clear()

    @property
    def config(self):
        return self.config_with({"token": self.plane.token})

    @property
    def wrong_config(self):
        return self.config_with({"token": "not-the-s3cret"})

    @property
    def environment(self):
        return {}

    def config_with(self, user, **cluster):
        """`cluster` replaces fields of each cluster in the kubeconfig."""
        trust = {"certificate-authority-data": base64.b64encode(self.plane.authority.certificate).decode()}
        kubeconfig = {
            "current-context": self.REGIONS[0],
            "users": [{"name": "dstackd", "user": user}],
            "clusters": [
                {"name": name, "cluster": {"server": f"{self.url}/{name}", **trust, **cluster}}
                for name in self.regions
            ],
            "contexts": [
                {"name": name, "context": {"cluster": name, "user": "dstackd", "namespace": region.namespace}}
                for name, region in self.regions.items()
            ],
        }
        return {
            "type": self.TYPE,
            "kubeconfig": {"data": yaml.safe_dump(kubeconfig)},
            "contexts": list(self.REGIONS),
        }

    def action_of(self, request):
        line = f"{request.method} {request.path}"
        return next((action for pattern, action in _ACTIONS.items() if re.fullmatch(pattern, line)), "other")

    def serve(self, request):
        _, name, path = request.path.split("/", 2)
        region = self.regions[name]
        if path.startswith("api/v1/nodes?"):
            path += f"&{region.selector}"
        if self.page_size:
            path = re.sub(r"limit=\d+", f"limit={self.page_size}", path)
        headers = {
            key: value for key, value in request.headers.items() if key in ("authorization", "content-type")
        }
        answer = self.plane.pool.request(
            request.method, f"/{path}", body=request.body or None, headers=headers
        )
        if request.method != "GET" and answer.status < 300 and "dryRun" not in urlsplit(path).query:
            self._react(region, request.method, answer.json())
        return Response(answer.status, answer.data, {"Content-Type": answer.headers["Content-Type"]})

    def refuse(self, request, how):
        if how == "no_capacity":
            response = self.serve(request)
            if self.action_of(request) == "launch" and response.status == 201:
                self.run_out_after_accepting(self.vms[-1])
            return response
        code, reason, message = _REFUSALS[how]
        status = {"kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message}
        return Response(code, json.dumps(status).encode(), {"Retry-After": 1} if code == 429 else {})

    def pod(self, vm):
        return self.regions[vm.region].call("GET", f"pods/{vm.id}")

    def boot(self, vm):
        region, pod = self.regions[vm.region], self.pod(vm)
        if pod["spec"].get("schedulingGates"):
            return
        vm.login = region.login_for(pod)
        if (None, vm.instance_type) in self.sold_out:
            self.run_out_after_accepting(vm)
        elif not region.place(pod):
            vm.state = "stopped"
        else:
            super().boot(vm)
        if vm.state == "running":
            region.report_container(vm.id, "Running", {"running": {}}, podIP=vm.address)

    def end(self, vm, state="gone"):
        with self.lock:
            super().end(vm, state)
            if state == "gone":
                self.regions[vm.region].remove_pod(vm.id)

    def interrupt(self, vm):
        """The kubelet evicts it."""
        why = "The node was low on resource: memory."
        disruption = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "TerminationByKubelet",
            "message": why,
        }
        with self.lock:
            self.end(vm, "stopped")
            self.regions[vm.region].report(
                vm.id, phase="Failed", reason="Evicted", message=why, conditions=[disruption]
            )

    def run_out_after_accepting(self, vm):
        self.end(vm, "stopped")
        self.regions[vm.region].refuse_place(vm.id, _FULL)

    def fail_pull(self, vm):
        self.end(vm, "stopped")
        self.regions[vm.region].report_container(vm.id, "Pending", {"waiting": pull_failure(vm.image)})

    def exit(self, vm, status, output):
        self.end(vm, "stopped")
        ending = {"exitCode": status, "reason": "Error"}
        if self.pod(vm)["spec"]["containers"][0]["terminationMessagePolicy"] == "FallbackToLogsOnError":
            ending["message"] = output[-2048:]
        self.regions[vm.region].report_container(vm.id, "Failed", {"terminated": ending})

    def add_machine(self, tags):
        region = self.regions[self.REGIONS[0]]
        metadata = {
            "name": f"{name_for(tags)}-{token_hex(2)}",
            "labels": tags,
            "annotations": {TYPE_ANNOTATION: self.SMALL},
        }
        container = {"name": "main", "image": "busybox", "command": ["/bin/sh", "-c", "exec sleep infinity"]}
        spec = {
            "containers": [container],
            "nodeSelector": {nodes.TYPE_LABEL: self.SMALL},
            "automountServiceAccountToken": False,
        }
        with self.lock:
            self.vms.append(
                vm := region.vm_of(region.call("POST", "pods", {"metadata": metadata, "spec": spec}))
            )
            self.boot(vm)
        return vm

    def add_disk(self, zone, size_gb, tags=None):
        spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": f"{size_gb}Gi"}}}
        claim = {"metadata": {"generateName": "claim-", "labels": tags}, "spec": spec}
        return self.regions[self.REGIONS[0]].call("POST", "persistentvolumeclaims", claim)["metadata"]["name"]

    def disks(self):
        lists = (region.call("GET", "persistentvolumeclaims")["items"] for region in self.regions.values())
        return [claim["metadata"]["name"] for claims in lists for claim in claims]

    def leftovers(self):
        return [secret["name"] for region in self.regions.values() for secret in region.pull_secrets()]

    def _react(self, region, method, item):
        match method, item["kind"]:
            case "POST", "Pod":
                self.vms.append(region.vm_of(item))
            case "DELETE", "Pod":
                vm = next(vm for vm in reversed(self.vms) if vm.id == item["metadata"]["name"])
                if vm.state in ("running", "leaving") and self.pod(vm):
                    vm.state = "leaving"
                else:
                    self.end(vm)
            case "POST" | "PUT", "Deployment":
                self.jumps[region.name].roll_out(item)
            case "POST", "Service":
                self.jumps[region.name].publish(item)


def _loopback_address():
    """Of its own, since API servers that run side by side hand out the same node ports."""
    return ".".join(["127", *(str(SystemRandom().randrange(1, 255)) for _ in range(3))])
