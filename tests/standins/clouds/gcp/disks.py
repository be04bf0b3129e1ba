from tests.standins.clouds.gcp.instances import MACHINE_TYPES
from tests.standins.clouds.gcp.wire import ROOT, check_labels, exists, in_use, last, not_found, require


class Disks:
    """A part of `GcpCloud`."""

    def disks_insert(self, call):
        body, zone = call.body, call.place["zone"]
        path = self.path_of(zone, "disks", body["name"])
        if path in self.data_disks:
            raise exists(path)
        check_labels(body.get("labels", {}))
        require(body["type"].endswith(f"zones/{zone}/diskTypes/pd-balanced"), "resource.type", "no such type")
        require(10 <= int(body["sizeGb"]) <= 65536, "resource.sizeGb", "it must be from 10 to 65536")
        if not (error := self.doom(call)):
            self.add_disk(zone, body["sizeGb"], body.get("labels"), name=body["name"])
        return self.begin(call, path, error=error)

    def disks_get(self, call):
        return self._describe_disk(self._disk_path(call))

    def disks_delete(self, call):
        path = self._disk_path(call)
        for user in self._users(path):
            raise in_use(path, user)
        if not (error := self.doom(call)):
            del self.data_disks[path]
        return self.begin(call, path, error=error)

    def disks_aggregated_list(self, call):
        booted = [vm for vm in self.vms if vm.id in self.requests]
        boot_disks = [disk for disk in map(self._boot_disk, booted) if disk]
        return self.aggregated(call, [*map(self._describe_disk, self.data_disks), *boot_disks])

    def instances_attach_disk(self, call):
        vm, source = self.vm_of(call), call.body["source"].removeprefix(ROOT)
        if source not in self.data_disks:
            raise not_found(source)
        require(f"/zones/{vm.zone}/" in source, "resource.source", "the disk is in another zone")
        machine, kind = MACHINE_TYPES[vm.instance_type], last(self._describe_disk(source)["type"])
        takes_it = kind in (machine.boot_disk, *machine.other_disks)
        require(takes_it, "resource.source", f"{kind} cannot be used by {vm.instance_type}")
        for user in self._users(source):
            raise in_use(source, user)
        if not (error := self.doom(call)):
            vm.volumes[last(source)] = device = f"/dev/disk/by-id/google-{call.body['deviceName']}"
            self.hosts.plug(vm, last(source), device)
        return self.begin(call, self.path_of(vm.zone, "instances", vm.id), error=error)

    def instances_detach_disk(self, call):
        vm, device = self.vm_of(call), f"/dev/disk/by-id/google-{call.query['deviceName']}"
        names = [name for name, path in vm.volumes.items() if path == device]
        require(names, "deviceName", "no attached disk has this device name")
        move = (vm, names[0], device)
        if not (error := self.doom(call)):
            self.detaching.append(move)
        path = self.path_of(vm.zone, "instances", vm.id)
        return self.begin(
            call, path, error=error, is_done=lambda: all(it is not move for it in self.detaching)
        )

    def finish_detaching(self):
        while self.detaching:
            vm, name, device = self.detaching.pop()
            if vm.volumes.pop(name, None):
                self.hosts.unplug(vm, name, device)

    def add_disk(self, zone, size_gb, tags=None, name=None, kind="pd-balanced"):
        with self.lock:
            name = name or f"added-disk-{len(self.data_disks)}"
            self.data_disks[self.path_of(zone, "disks", name)] = {
                "sizeGb": str(size_gb),
                "labels": tags or {},
                "type": f"{ROOT}{self.path_of(zone, 'diskTypes', kind)}",
            }
            return name

    def disks(self):
        return [last(path) for path in self.data_disks]

    def _disk_path(self, call):
        if (path := self.path_of(call.place["zone"], "disks", call.place["disk"])) not in self.data_disks:
            raise not_found(path)
        return path

    def _users(self, path):
        attached = (vm for vm in self.vms if last(path) in vm.volumes and f"/{vm.zone}/" in path)
        return [ROOT + self.path_of(vm.zone, "instances", vm.id) for vm in attached]

    def _describe_disk(self, path):
        zone = ROOT + path.rsplit("/", 2)[0]
        fixed = {"name": last(path), "zone": zone, "status": "READY"}
        return fixed | {"users": self._users(path)} | self.data_disks[path]

    def _boot_disk(self, vm):
        attached = self.requests[vm.id]["disks"][0]
        if vm.state == "gone" and attached.get("autoDelete"):
            return None
        disk = attached["initializeParams"]
        return {
            "name": vm.id,
            "zone": f"{ROOT}projects/{self.project}/zones/{vm.zone}",
            "status": "READY",
            "sizeGb": disk["diskSizeGb"],
            "type": disk["diskType"],
            "sourceImage": ROOT + disk["sourceImage"],
            "labels": disk.get("labels", {}),
            "users": [] if vm.state == "gone" else [ROOT + self.path_of(vm.zone, "instances", vm.id)],
        }
