"""Instances, and the rules by which Compute Engine refuses one."""

from collections import Counter
from dataclasses import dataclass

from tests.standins.clouds.base import Vm
from tests.standins.clouds.gcp.operations import NO_CAPACITY, OVER_QUOTA, Operation
from tests.standins.clouds.gcp.wire import ROOT, check_labels, exists, last, not_found, region_of, require


@dataclass(frozen=True)
class MachineType:
    cpus: int
    gpus: int = 0
    most_interfaces: int = 2
    boot_disk: str = "pd-balanced"
    arch: str = "X86_64"
    can_be_collocated: bool = True
    other_disks: tuple = ("pd-ssd", "pd-standard")  # What it attaches besides disks of its boot disk's type.


_HYPERDISK_ONLY = {"boot_disk": "hyperdisk-balanced", "other_disks": ()}
_A3_DISKS = ("pd-ssd", "hyperdisk-balanced")
MACHINE_TYPES = {
    "e2-small": MachineType(2, can_be_collocated=False),
    "e2-standard-2": MachineType(2, can_be_collocated=False),
    "n1-standard-4": MachineType(4, can_be_collocated=False),
    "n2-standard-2": MachineType(2),
    "n4-standard-2": MachineType(2, **_HYPERDISK_ONLY),
    "c4a-standard-4": MachineType(4, arch="ARM64", **_HYPERDISK_ONLY),
    "g2-standard-4": MachineType(4, gpus=1, other_disks=("pd-ssd",)),
    "a3-highgpu-8g": MachineType(208, gpus=8, most_interfaces=5, other_disks=_A3_DISKS),
    "a3-megagpu-8g": MachineType(208, gpus=8, most_interfaces=9, other_disks=_A3_DISKS),
    "a4-highgpu-8g": MachineType(224, gpus=8, most_interfaces=10, **_HYPERDISK_ONLY),
}
_STATUSES = {"starting": "STAGING", "running": "RUNNING", "stopped": "TERMINATED", "leaving": "STOPPING"}
_SHARE_CPUS = ("e2-", "n1-")  # The series that count against the quota `CPUS`.


class Instances:
    """A part of `GcpCloud`."""

    def instances_insert(self, call):
        body, zone = call.body, call.place["zone"]
        path = self.path_of(zone, "instances", body["name"])
        if self.living(zone, body["name"]):
            raise exists(path)
        vm = self._read_vm(body, zone)
        if error := self._shortage(vm) or self.doom(call):
            return self.begin(call, path, error=error)
        self.vms.append(vm)
        self.requests[vm.id] = body
        return self.begin(call, path, is_done=lambda: vm.state != "starting")

    def machine_types_get(self, call):
        name = call.place["machineType"]
        if (kind := MACHINE_TYPES.get(name)) is None:
            raise not_found(self.path_of(call.place["zone"], "machineTypes", name))
        gpus = [{"guestAcceleratorCount": kind.gpus}] if kind.gpus else []
        return {"name": name, "architecture": kind.arch, "accelerators": gpus}

    def instances_get(self, call):
        return self._describe(self.vm_of(call))

    def instances_delete(self, call):
        vm = self.vm_of(call)
        path = self.path_of(vm.zone, "instances", vm.id)
        if error := self.doom(call):
            return self.begin(call, path, error=error)
        if vm.state == "stopped":  # Its host has been halted already.
            vm.address = None
        vm.state = "leaving"
        return self.begin(call, path, is_done=lambda: vm.state == "gone")

    def instances_aggregated_list(self, call):
        return self.aggregated(call, [self._describe(vm) for vm in self.machines() if self._shows(vm)])

    def living(self, zone, name):
        return next((vm for vm in self.vms if (vm.id, vm.zone) == (name, zone) and vm.state != "gone"), None)

    def vm_of(self, call):
        zone, name = call.place["zone"], call.place["instance"]
        if (vm := self.living(zone, name)) is None or not self._shows(vm):
            raise not_found(self.path_of(zone, "instances", name))
        return vm

    def interrupt(self, vm):
        with self.lock:
            self.operations.append(Operation("compute.instances.preempted", self._path(vm)))
            action = self.requests[vm.id]["scheduling"].get("instanceTerminationAction")
            self.end(vm, "gone" if action == "DELETE" else "stopped")

    def run_out_after_accepting(self, vm):
        with self.lock:
            (insert,) = (it for it in self.operations if (it.kind, it.target) == ("insert", self._path(vm)))
            insert.error = NO_CAPACITY
            self.end(vm)

    def add_machine(self, tags):
        with self.lock:
            region = self.REGIONS[0]
            vm = Vm(
                f"added-{len(self.vms)}", region, self.zones(region)[0], self.SMALL, False, dict(tags), "", 20
            )
            vm.state = "running"
            self.vms.append(vm)
            return vm

    def _path(self, vm):
        return self.path_of(vm.zone, "instances", vm.id)

    def _shows(self, vm):
        return not (self.hides_starting and vm.state == "starting")

    def _describe(self, vm):
        request = self.requests.get(vm.id, {})
        interface = {"networkIP": vm.address} if vm.address else {}
        if request.get("networkInterfaces", [{}])[0].get("accessConfigs"):
            interface["accessConfigs"] = [{"natIP": self.public_address(vm)} if vm.address else {}]
        return {
            "name": vm.id,
            "selfLink": ROOT + self._path(vm),
            "zone": f"{ROOT}projects/{self.project}/zones/{vm.zone}",
            "machineType": ROOT + self.path_of(vm.zone, "machineTypes", vm.instance_type),
            "status": _STATUSES[vm.state],
            "labels": vm.tags,
            "scheduling": {"provisioningModel": "SPOT" if vm.spot else "STANDARD"},
            "networkInterfaces": [interface],
        }

    def _read_vm(self, body, zone):
        name = last(body.get("machineType", ""))
        is_known = name in MACHINE_TYPES and body["machineType"].endswith(f"zones/{zone}/machineTypes/{name}")
        require(is_known, "resource.machineType", f"it does not exist in {zone}")
        kind = MACHINE_TYPES[name]
        check_labels(body.get("labels", {}))
        disk = self._check_boot_disk(body, zone, kind)
        self._check_interfaces(body, zone, kind, self.image_at(disk["sourceImage"]))
        _check_scheduling(body, name, zone)
        for account in body.get("serviceAccounts", ()):
            require(
                account["email"] in self.service_accounts, "resource.serviceAccounts", "it does not exist"
            )
        metadata = {item["key"]: item["value"] for item in body.get("metadata", {}).get("items", ())}
        require(
            all(len(value) <= 256 * 1024 for value in metadata.values()), "resource.metadata", "too large"
        )
        return Vm(
            body["name"],
            region_of(zone),
            zone,
            name,
            spot=body.get("scheduling", {}).get("provisioningModel") == "SPOT",
            tags=dict(body.get("labels", {})),
            boot_script=metadata.get("startup-script", ""),
            disk_gb=int(disk["diskSizeGb"]),
            placement_group=self.policy_for(body, zone, kind),
            reservation=self.reservation_for(body, zone),
        )

    def _check_boot_disk(self, body, zone, kind):
        require(body.get("disks", [{}])[0].get("boot"), "resource.disks", "the first must be the boot disk")
        disk, field = body["disks"][0]["initializeParams"], "resource.disks[0].initializeParams"
        image = self.image_at(disk["sourceImage"])
        check_labels(disk.get("labels", {}))
        require(int(image["diskSizeGb"]) <= int(disk["diskSizeGb"]) <= 65536, field, "the size does not fit")
        require(image["architecture"] == kind.arch, field, "the image is for another architecture")
        require(
            disk["diskType"].endswith(f"{zone}/diskTypes/{kind.boot_disk}"), field, "the type does not fit"
        )
        return disk

    def _check_interfaces(self, body, zone, kind, image):
        interfaces, field = body.get("networkInterfaces", []), "resource.networkInterfaces"
        require(1 <= len(interfaces) <= kind.most_interfaces, field, "too few or too many")
        for interface in interfaces:
            self.check_subnet(interface, region_of(zone))
            has_driver = {"type": "GVNIC"} in image["guestOsFeatures"]
            require(interface.get("nicType") != "GVNIC" or has_driver, field, "the image lacks gVNIC")
        places = Counter(it["subnetwork" if it.get("nicType") == "MRDMA" else "network"] for it in interfaces)
        require(max(places.values()) == 1, field, "two are in the same network")

    def _shortage(self, vm):
        if vm.reservation:
            return None if self.has_room(vm.reservation) else NO_CAPACITY
        if (vm.zone, vm.instance_type) in self.sold_out:
            return NO_CAPACITY
        if vm.instance_type.startswith(_SHARE_CPUS) and "CPUS" in self.quotas:
            counted = [
                it
                for it in self.machines()
                if it.region == vm.region and it.instance_type.startswith(_SHARE_CPUS)
            ]
            if sum(MACHINE_TYPES[it.instance_type].cpus for it in [vm, *counted]) > self.quotas["CPUS"]:
                return OVER_QUOTA
        return None


def _check_scheduling(body, name, zone):
    scheduling, field = body.get("scheduling", {}), "resource.scheduling"
    model = scheduling.get("provisioningModel", "STANDARD")
    attached = body.get("guestAccelerators", ())
    for accelerator in attached:
        is_offered = f"zones/{zone}/acceleratorTypes/nvidia-tesla-" in accelerator["acceleratorType"]
        require(is_offered and name.startswith("n1-"), "resource.guestAccelerators", "it cannot be attached")
    stops = scheduling.get("onHostMaintenance", "TERMINATE" if model == "SPOT" else "MIGRATE") == "TERMINATE"
    must_stop = attached or MACHINE_TYPES[name].gpus or model == "SPOT" or body.get("resourcePolicies")
    require(stops or not must_stop, field, "it does not support live migration")
    require(not stops or model == "SPOT" or not name.startswith("e2-"), field, "E2 must migrate")
    require(model != "SPOT" or not scheduling.get("automaticRestart"), field, "spot cannot restart")
    require(model != "STANDARD" or "instanceTerminationAction" not in scheduling, field, "it never ends")
