"""Instances, with their managed boot disks. The `Vm` is the truth, and the instance is drawn from it."""

import yaml

from tests.standins.clouds.base import Vm
from tests.standins.clouds.nebius.store import id_of
from tests.standins.clouds.nebius.wire import Refusal, invalid, not_found

IMAGE_FAMILY = "ubuntu24.04-cuda13.0"
_SHOWN = ("resources", "preemptible")  # The rest of a spec is slow to encode.
_STATES = {"starting": "STARTING", "running": "RUNNING", "stopped": "STOPPED", "leaving": "DELETING"}


class Instances:
    def __init__(self, cloud):
        self.cloud, self.store = cloud, cloud.store

    def create(self, call):
        metadata, spec = call.body["metadata"], call.body.get("spec", {})
        project_id, labels = metadata["parent_id"], metadata.get("labels", {})
        preset = self._check_resources(project_id, spec)
        self._check_network(project_id, spec)
        self._check_price(project_id, spec)
        cluster = self._check_cluster(project_id, spec, preset)
        disk = _checked_boot_disk(spec)
        script = _script_in(spec.get("cloud_init_user_data", ""))
        instance = self.store.add("Instance", project_id, metadata["name"], labels=labels, spec=spec)
        size_gb = int(disk["spec"]["size_gibibytes"])
        status = {"state": "READY", "managed_by": id_of(instance), "size_bytes": size_gb * 2**30}
        self.store.add("Disk", project_id, disk["name"], labels=disk.get("labels"), status=status)
        self.cloud.vms.append(
            Vm(
                id_of(instance),
                self.store.get("Project", project_id)["spec"]["region"],
                None,
                "{platform} {preset}".format(**spec["resources"]),
                "preemptible" in spec,
                labels,
                script,
                size_gb,
                placement_group=cluster and cluster["metadata"]["name"],
                name=metadata["name"],
            )
        )
        return self.store.begin(instance, call)

    def delete(self, call):
        instance = self.store.get("Instance", call.body["id"])
        if running := self.store.under_way(id_of(instance)):
            conflict = {"conflicting_operation_id": running["id"], "resource_id": id_of(instance)}
            raise Refusal("ABORTED", "Another operation is running", operation_conflict=conflict)
        operation = self.store.begin(instance, call)
        if failure := self.cloud.deletion_failure:
            self.cloud.pending.append(lambda: self.store.finish(id_of(instance), failure))
        else:
            self.vm(id_of(instance)).state = "leaving"
        return operation

    def vm(self, instance_id):
        return next(vm for vm in self.cloud.vms if vm.id == instance_id)

    def forget(self, vm):
        self.store.finish(vm.id)
        self.store.of["Instance"].pop(vm.id, None)
        for disk in list(self.store.of["Disk"].values()):
            if disk["status"].get("managed_by") == vm.id:
                del self.store.of["Disk"][id_of(disk)]

    def shown(self, instance):
        """One that is being made is `STOPPED` at first, as Nebius's documentation has it."""
        vm, is_busy = self.vm(id_of(instance)), self.store.under_way(id_of(instance)) is not None
        status = {"state": "STOPPED" if vm.state == "starting" else _STATES[vm.state], "reconciling": is_busy}
        if vm.state == "running":
            address = {"address": f"{vm.address}/32"}
            status["network_interfaces"] = [{"ip_address": address, "public_ip_address": address}]
        spec = {name: value for name, value in instance["spec"].items() if name in _SHOWN}
        return instance | {"spec": spec, "status": status}

    def _check_resources(self, project_id, spec):
        if "resources" not in spec:
            raise invalid("spec.resources", "value is required")
        if not (platform := self.store.find("Platform", project_id, spec["resources"]["platform"])):
            raise invalid("spec.resources.platform", "no such platform")
        if "preemptible" in spec and not platform["status"].get("allowed_for_preemptibles"):
            raise invalid("spec.preemptible", "the platform takes no preemptible instances")
        for preset in platform["spec"]["presets"]:
            if preset["name"] == spec["resources"].get("preset"):
                return preset
        raise invalid("spec.resources.preset", "no such preset")

    def _check_network(self, project_id, spec):
        (interface,) = spec["network_interfaces"]
        if not interface.get("name") or "ip_address" not in interface:
            raise invalid("spec.network_interfaces", "name and ip_address are required")
        assert "public_ip_address" in interface, "Nothing could reach it."
        self._in_project("Subnet", interface["subnet_id"], project_id)

    def _check_price(self, project_id, spec):
        if ("preemptible" in spec) != bool(spec.keys() & {"spot_pricing_policy", "follows_spot_price"}):
            raise invalid("spec.pricing_model", "does not match preemptible")
        if "preemptible" in spec and (spec["preemptible"], spec.get("recovery_policy")) != (
            {"on_preemption": "STOP"},
            "FAIL",
        ):
            raise invalid("spec.preemptible", "needs on_preemption STOP and recovery_policy FAIL")
        if "spot_pricing_policy" in spec:
            policy = self._in_project("PricingPolicy", spec["spot_pricing_policy"]["id"], project_id)
            if policy["spec"]["compute_instance_spec"]["v1"]["platform"] != spec["resources"]["platform"]:
                raise invalid("spec.spot_pricing_policy", "is for another platform")

    def _check_cluster(self, project_id, spec, preset):
        if "gpu_cluster" not in spec:
            return None
        if not preset["allow_gpu_clustering"]:
            raise invalid("spec.gpu_cluster", "the preset cannot be clustered")
        cluster = self._in_project("GpuCluster", spec["gpu_cluster"]["id"], project_id)
        if cluster["status"].get("reconciling"):
            raise Refusal("FAILED_PRECONDITION", "The GPU cluster is not ready")
        return cluster

    def _in_project(self, kind, resource_id, project_id):
        resource = self.store.get(kind, resource_id)
        if resource["metadata"]["parent_id"] != project_id:
            raise not_found(resource_id)
        return resource


def _checked_boot_disk(spec):
    disk = spec["boot_disk"]["managed_disk"]
    if spec["boot_disk"].get("attach_mode") != "READ_WRITE" or disk["spec"].get("type") != "NETWORK_SSD":
        raise invalid("spec.boot_disk", "needs an attach mode and a type")
    if (family := disk["spec"]["source_image_family"]["image_family"]) != IMAGE_FAMILY:
        raise not_found(family)
    if not 40 <= int(disk["spec"]["size_gibibytes"]) <= 8192:
        raise invalid("spec.boot_disk.managed_disk.spec.size", "must be between 40 and 8192 GiB")
    return disk


def _script_in(user_data):
    if len(user_data) > 32768 or not user_data.startswith("#cloud-config\n"):
        raise invalid("spec.cloud_init_user_data", "is not cloud-init's, or too long")
    ((shell, option, script),) = yaml.safe_load(user_data)["runcmd"]
    assert (shell, option) == ("/bin/sh", "-c")
    return script
