"""Volumes. moto keeps them, and the wrapper adds tokens, zones, device names and slow detaching."""

import re

from tests.standins.clouds.aws.rules import require
from tests.standins.clouds.aws.wire import ask_moto, tag_list


def device_path(disk_id):
    return f"/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_{disk_id.replace('-', '')}"


def tags_of(in_moto):
    return {tag["key"]: tag["value"] for tag in in_moto.get_tags()}


class Volumes:
    def create_volume(self, call):
        params, zone = call.params, call.params["AvailabilityZone"]
        require(zone in self.zones(call.region), "InvalidZone.NotFound", f"The zone '{zone}' does not exist.")
        require(
            1 <= params["Size"] <= 65536, "InvalidParameterValue", f"Volume of {params['Size']}GiB is invalid"
        )
        self.stop_if_dry(call)
        key = (zone, params["ClientToken"])
        if key not in self.volume_tokens:
            self.volume_tokens[key] = (params, ask_moto(self.account_id, call))
        first_params, volume = self.volume_tokens[key]
        require(first_params == params, "IdempotentParameterMismatch", "The arguments differ.")
        return self._describe_volume(volume) | {"State": "creating"}

    def describe_volumes(self, call):
        self.stop_if_dry(call)
        volumes = self.ec2(call.region).volumes.values()
        wanted = call.filters.get("volume-id")  # Reading the tags is slow.
        candidates = [it for it in volumes if not wanted or "*" in wanted[0] or it.id in wanted]
        found = [it for it in candidates if call.selects({"volume-id": it.id}, tags_of(it))]
        return self.page(
            call, "Volumes", [self._describe_volume(it) for it in found if self.is_visible(it.id)]
        )

    def delete_volume(self, call):
        self.stop_if_dry(call)
        self.ec2(call.region).delete_volume(call.params["VolumeId"])
        return {}

    def attach_volume(self, call):
        self.stop_if_dry(call)
        volume = self.ec2(call.region).get_volume(call.params["VolumeId"])
        vm, device = self.instance(call.region, call.params["InstanceId"]), call.params["Device"]
        require(not volume.attachment, "VolumeInUse", f"{volume.id} is already attached to an instance")
        require(vm.state in ("running", "stopped"), "IncorrectState", f"Instance '{vm.id}' is not 'running'.")
        require(volume.zone.name == vm.zone, "InvalidVolume.ZoneMismatch", "The volume is in another zone.")
        is_free = (
            re.fullmatch(r"/dev/(sd|xvd)[b-z]", device) and device not in vm.in_moto.block_device_mapping
        )
        require(is_free, "InvalidParameterValue", f"Invalid value '{device}' for unixDevice.")
        result = ask_moto(self.account_id, call)
        vm.volumes[volume.id] = device_path(volume.id)
        self.hosts.plug(vm, volume.id, vm.volumes[volume.id])
        return result

    def detach_volume(self, call):
        self.stop_if_dry(call)
        volume = self.ec2(call.region).get_volume(call.params["VolumeId"])
        require(volume.attachment, "IncorrectState", f"Volume '{volume.id}' is in the 'available' state.")
        vm = self.instance(call.region, call.params["InstanceId"])
        require(volume.id in vm.volumes, "InvalidAttachment.NotFound", "It is not attached to that instance.")
        volume.attachment.status = "detaching"
        if call.params.get("Force"):
            self.forced.append(volume.id)
            self.let_go(vm, volume.id)
        return {"VolumeId": volume.id, "InstanceId": vm.id, "State": "detaching"}

    def finish_detaching(self):
        for vm in self.vms:
            for disk_id in list(vm.volumes):
                if self.ec2(vm.region).get_volume(disk_id).attachment.status == "detaching":
                    self.let_go(vm, disk_id)

    def let_go(self, vm, disk_id):
        self.hosts.unplug(vm, disk_id, vm.volumes.pop(disk_id))
        self.ec2(vm.region).detach_volume(disk_id, vm.id, None)

    def _describe_volume(self, volume):
        return {
            "VolumeId": volume.id,
            "VolumeType": volume.volume_type,
            "Size": volume.size,
            "AvailabilityZone": volume.zone.name,
            "State": volume.status,
            "Tags": tag_list(tags_of(volume)),
            "Attachments": [
                {
                    "InstanceId": it.instance.id,
                    "Device": it.device,
                    "State": it.status,
                    "DeleteOnTermination": it.instance.block_device_mapping[it.device].delete_on_termination,
                }
                for it in volume.attachments
            ],
        }
