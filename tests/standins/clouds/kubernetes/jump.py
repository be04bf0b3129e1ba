"""The Deployment's controller and the NodePort, for a region's jump pod."""

from dataclasses import replace
from secrets import token_hex
from shlex import quote

from tests.standins.clouds.base import NoHosts
from tests.standins.clouds.kubernetes.node_port import NodePort

# The hosts have only a job's image, which this makes one for an sshd.
_AS_IN_ITS_IMAGE = (
    "printf 'root:x:0:0::/root:/bin/sh\\nsshd:x:22:22::/run/sshd:/bin/false\\n' > /etc/passwd\n"
    "echo 'root:*:19000::::::' > /etc/shadow\n"
)


class JumpController:
    def __init__(self, region, hosts):
        self._region, self._hosts = region, hosts
        self.vm = None  # While it has a pod.
        self._port = None

    def roll_out(self, deployment):
        """Replace the pod with one of this template."""
        self.stop()
        region, name, template = self._region, deployment["metadata"]["name"], deployment["spec"]["template"]
        metadata = template["metadata"] | {"name": f"{name}-{token_hex(3)}"}
        pod = region.call("POST", "pods", template | {"metadata": metadata})
        vm = region.vm_of(pod)
        script = _AS_IN_ITS_IMAGE + self._mounting_secrets(pod) + vm.boot_script
        self.vm = vm = replace(vm, network="both", boot_script=script)
        is_placed = region.place(pod)
        if is_placed and "missing" in vm.image:
            region.report_container(vm.id, "Pending", {"waiting": pull_failure(vm.image)})
        elif is_placed:
            vm.address, vm.state = self._hosts.boot(vm), "running"
            region.report_container(vm.id, "Running", {"running": {}}, podIP=vm.address)
        counts = {"replicas": 1, "updatedReplicas": 1, "readyReplicas": int(vm.state == "running")}
        status = {"observedGeneration": deployment["metadata"]["generation"], **counts}
        region.call("PATCH", f"deployments/{name}/status", {"status": status})

    def publish(self, service):
        self.close_port()
        if not isinstance(self._hosts, NoHosts):  # Its addresses are invented.
            self._port = NodePort(
                self._region.address, service["spec"]["ports"][0]["nodePort"], self._endpoint
            )

    def stop(self):
        if vm := self.vm:
            self.vm = None
            if vm.state == "running":
                self._hosts.halt(vm)
            self._region.remove_pod(vm.id)

    def close_port(self):
        if self._port:
            self._port.close()
            self._port = None

    def _endpoint(self):
        vm = self.vm
        return (vm.address, vm.port) if vm and vm.state == "running" else None

    def _mounting_secrets(self, pod):
        """Commands that put the files of its secret volume in place."""
        (volume,), (mount,) = pod["spec"]["volumes"], pod["spec"]["containers"][0]["volumeMounts"]
        source, lines = volume["secret"], [f"mkdir -p {mount['mountPath']}"]
        data = self._region.secret(source["secretName"])
        for item in source["items"]:
            path = f"{mount['mountPath']}/{item['path']}"
            lines.append(
                f"printf %s {quote(data[item['key']])} > {path}; chmod {source['defaultMode']:o} {path}"
            )
        return "\n".join([*lines, ""])


def pull_failure(image):
    message = f'failed to resolve reference "{image}": {image}: not found'
    return {"reason": "ErrImagePull", "message": message}
