"""Instances. moto keeps their ids, interfaces and disks. Their states and addresses are the wrapper's."""

from base64 import b64decode
from dataclasses import dataclass, field, replace

from tests.standins.clouds.aws import rules
from tests.standins.clouds.aws.rules import require
from tests.standins.clouds.aws.wire import Refusal, ask_moto, tag_list
from tests.standins.clouds.base import Vm

STATES = {
    "starting": {"Code": 0, "Name": "pending"},
    "running": {"Code": 16, "Name": "running"},
    "leaving": {"Code": 32, "Name": "shutting-down"},
    "gone": {"Code": 48, "Name": "terminated"},
    "stopped": {"Code": 80, "Name": "stopped"},
}


@dataclass
class Instance(Vm):
    request: dict = field(default_factory=dict, repr=False)  # The parameters of its RunInstances.
    reason: str | None = None
    in_moto: object = field(default=None, repr=False)

    @property
    def groups(self):
        return self.request["NetworkInterfaces"][0].get("Groups", [])

    @property
    def interface_id(self):
        return self.in_moto.nics[0].id


class Instances:
    def run_instances(self, call):
        params = call.params
        zone = self._check_request(call)
        if token := params.get("ClientToken"):  # It holds for one zone only.
            for vm in self.vms:
                if (vm.zone, vm.request.get("ClientToken")) == (zone, token):
                    require(vm.request == params, "IdempotentParameterMismatch", "The arguments differ.")
                    require(vm.state != "gone", "IdempotentInstanceTerminated", "The instance has ended.")
                    return {"Instances": [self._describe(vm)]}
        target = params.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget", {})
        reservation_id = target.get("CapacityReservationId")
        rules.check_reservation(
            params, zone, reservation_id and self.reservation(call.region, reservation_id)
        )
        self.stop_if_dry(call)
        if (zone, params["InstanceType"]) in self.sold_out and not reservation_id:
            raise Refusal(
                "InsufficientInstanceCapacity", f"We do not have sufficient capacity in {zone}.", 500
            )
        return {"Instances": [self._describe(self.start(call, zone, reservation_id))]}

    def _check_request(self, call):
        params, ec2 = call.params, self.ec2(call.region)
        image = self.images[call.region].get(params["ImageId"])
        require(image, "InvalidAMIID.NotFound", f"The image id '[{params['ImageId']}]' does not exist")
        require(
            params["MinCount"] == params["MaxCount"] == 1, "Unsupported", "The stand-in starts one at a time."
        )
        rules.check_machine(params, image)
        subnet = ec2.get_subnet(params["NetworkInterfaces"][0]["SubnetId"])
        zone, placement = subnet.availability_zone, params.get("Placement", {})
        require(
            placement.get("AvailabilityZone", zone) == zone, "InvalidParameterValue", "Wrong zone for subnet"
        )
        require(
            self.offers(zone, params["InstanceType"]), "Unsupported", f"The type is not supported in {zone}."
        )
        for group_id in {group for it in params["NetworkInterfaces"] for group in it.get("Groups", ())}:
            group = ec2.get_security_group_from_id(group_id)
            require(group, "InvalidGroup.NotFound", f"The security group '{group_id}' does not exist")
            require(
                group.vpc_id == subnet.vpc_id, "InvalidParameter", "Group and subnet are in different VPCs."
            )
        if profile := params.get("IamInstanceProfile"):
            self.require_permission(call, "iam:PassRole")
            require(
                profile["Name"] in self.instance_profiles, "InvalidParameterValue", "Invalid IAM profile name"
            )
        if name := placement.get("GroupName"):
            require(
                (call.region, name) in self.groups, "InvalidPlacementGroup.Unknown", f"'{name}' is unknown."
            )
            zones = {vm.zone for vm in self.machines() if vm.placement_group == name}
            require(zones <= {zone}, "InvalidParameterValue", "The placement group is in another zone.")
        return zone

    def start(self, call, zone, reservation_id=None):
        params = call.params
        # moto has no network cards, and would want the profile in its own IAM.
        plain = params | {"NetworkInterfaces": params["NetworkInterfaces"][:1], "IamInstanceProfile": {}}
        made = ask_moto(self.account_id, replace(call, params=plain)).instances[0]
        vm = Instance(
            made.id,
            call.region,
            zone,
            params["InstanceType"],
            spot=params.get("InstanceMarketOptions", {}).get("MarketType") == "spot",
            tags=call.tags_for("instance"),
            boot_script=b64decode(params.get("UserData", "")).decode(),
            disk_gb=params["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"],
            placement_group=params.get("Placement", {}).get("GroupName"),
            reservation=reservation_id,
            request=params,
            in_moto=made,
        )
        self.vms.append(vm)
        self.boot_disks.update(device.volume_id for device in made.block_device_mapping.values())
        return vm

    def describe_instances(self, call):
        self.stop_if_dry(call)
        found = [
            vm
            for vm in self.vms
            if vm.region == call.region
            and call.selects({"instance-id": vm.id, "client-token": vm.request.get("ClientToken")}, vm.tags)
            and self.is_visible(vm.id)
        ]
        return self.page(call, "Reservations", [{"Instances": [self._describe(vm)]} for vm in found])

    def terminate_instances(self, call):
        self.stop_if_dry(call)
        vms = [self.instance(call.region, instance_id) for instance_id in call.params["InstanceIds"]]
        for vm in vms:
            if vm.state not in ("leaving", "gone"):
                vm.reason = "Client.UserInitiatedShutdown"
                if vm.state == "stopped":  # It has been halted already.
                    self.end(vm)
                else:
                    vm.state = "leaving"
        return {
            "TerminatingInstances": [{"InstanceId": vm.id, "CurrentState": STATES[vm.state]} for vm in vms]
        }

    def instance(self, region, instance_id):
        found = next((vm for vm in self.vms if (vm.region, vm.id) == (region, instance_id)), None)
        require(found, "InvalidInstanceID.NotFound", f"The instance ID '{instance_id}' does not exist")
        return found

    def _describe(self, vm):
        is_there = vm.state != "gone"
        is_public = vm.request["NetworkInterfaces"][0].get("AssociatePublicIpAddress") or any(
            address.eni and address.eni.id == vm.interface_id for address in self.ec2(vm.region).addresses
        )
        # AWS lists them in no particular order.
        interfaces = [
            {
                "NetworkInterfaceId": f"{vm.interface_id}{number or ''}",
                "Attachment": {
                    "DeviceIndex": it["DeviceIndex"],
                    "NetworkCardIndex": it.get("NetworkCardIndex", 0),
                },
            }
            for number, it in enumerate(vm.request["NetworkInterfaces"])
        ][::-1]
        return {
            "InstanceId": vm.id,
            "InstanceType": vm.instance_type,
            "InstanceLifecycle": vm.request.get("InstanceMarketOptions", {}).get("MarketType"),
            "ClientToken": vm.request.get("ClientToken"),
            "State": STATES[vm.state],
            "StateReason": vm.reason
            and {"Code": vm.reason, "Message": f"{vm.reason}: the instance has ended."},
            "Placement": {"AvailabilityZone": vm.zone, "GroupName": vm.placement_group},
            "PrivateIpAddress": vm.address if is_there else None,
            "PublicIpAddress": vm.address if is_public and vm.state == "running" else None,
            "NetworkInterfaces": interfaces if is_there else [],
            "BlockDeviceMappings": [
                {"DeviceName": name, "Ebs": {"VolumeId": device.volume_id}}
                for name, device in vm.in_moto.block_device_mapping.items()
            ],
            "Tags": tag_list(vm.tags),
        }
