"""What an account has and may have: identity, regions, images, types, quotas, groups and reservations."""

from secrets import token_hex

from moto.ec2.models.instance_types import INSTANCE_TYPES

from tests.standins.clouds.aws.rules import require
from tests.standins.clouds.aws.wire import Refusal

DISABLED_REGION = "af-south-1"
_UBUNTU = "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-{}-server-20260101"
_DEEP_LEARNING = "Deep Learning {}Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) 20260101"
PUBLIC_IMAGES = (
    (_UBUNTU.format("amd64"), "099720109477", "x86_64", 8),
    (_UBUNTU.format("arm64"), "099720109477", "arm64", 8),
    (_DEEP_LEARNING.format(""), "amazon", "x86_64", 75),
    (_DEEP_LEARNING.format("ARM64 "), "amazon", "arm64", 75),
)
QUOTA_CODES = ("L-1216C47A", "L-34B43A08", "L-DB2E81BA", "L-3819A6DF", "L-417A185B", "L-7212CCBC")


class Account:
    def get_caller_identity(self, call):
        return {"Account": self.account_id, "Arn": f"arn:aws:iam::{self.account_id}:user/dstackd"}

    def get_instance_profile(self, call):
        if (name := call.params["InstanceProfileName"]) not in self.instance_profiles:
            raise Refusal("NoSuchEntity", f"Instance Profile {name} cannot be found.", 404)
        return {"InstanceProfile": {"InstanceProfileName": name}}

    def get_service_quota(self, call):
        code = call.params["QuotaCode"]
        require(call.params["ServiceCode"] == "ec2" and code in QUOTA_CODES, "NoSuchResourceException", code)
        return {"Quota": {"QuotaCode": code, "Value": self.quotas.get((call.region, code), 10_000.0)}}

    def describe_regions(self, call):
        regions = [{"RegionName": name, "OptInStatus": "opt-in-not-required"} for name in self.REGIONS]
        disabled = [{"RegionName": DISABLED_REGION, "OptInStatus": "not-opted-in"}]
        return {"Regions": regions + disabled * call.params.get("AllRegions", False)}

    def add_image(self, region, name, owner="self", architecture="x86_64", size_gb=30, **fields):
        image_id, device = f"ami-0{token_hex(8)}", fields.get("RootDeviceName", "/dev/sda1")
        self.images[region][image_id] = {
            "ImageId": image_id,
            "Name": name,
            "OwnerId": self.account_id if owner == "self" else owner,
            "Architecture": architecture,
            "State": "available",
            "CreationDate": "2026-01-01T00:00:00.000Z",
            "RootDeviceName": device,
            "BlockDeviceMappings": [{"DeviceName": device, "Ebs": {"VolumeSize": size_gb}}],
            **fields,
        }
        return image_id

    def describe_images(self, call):
        self.stop_if_dry(call)
        owners = [self.account_id if it == "self" else it for it in call.params.get("Owners", ())]
        found = [
            it
            for it in self.images[call.region].values()
            if (not owners or it["OwnerId"] in owners)
            and call.selects({"name": it["Name"], "architecture": it["Architecture"], "state": it["State"]})
        ]
        return self.page(call, "Images", found)

    def offers(self, zone, instance_type):
        return instance_type in self.instance_types and (zone, instance_type) not in self.not_offered

    def describe_instance_type_offerings(self, call):
        self.stop_if_dry(call)
        by_zone = call.params.get("LocationType") == "availability-zone"
        found = [
            {"InstanceType": name, "Location": place}
            for name in self.instance_types
            if call.selects({"instance-type": name})
            for place in (self.zones(call.region) if by_zone else [call.region])
            if self.offers(place, name)
        ]
        return self.page(call, "InstanceTypeOfferings", found)

    def describe_instance_types(self, call):
        self.stop_if_dry(call)
        names = call.params["InstanceTypes"]
        require(set(names) <= INSTANCE_TYPES.keys(), "InvalidInstanceType", f"Some do not exist: {names}")
        return {"InstanceTypes": [INSTANCE_TYPES[name] for name in names]}

    def create_placement_group(self, call):
        self.stop_if_dry(call)
        name = call.params["GroupName"]
        require(
            len(name) <= 255 and call.params["Strategy"] == "cluster", "InvalidParameterValue", "Bad group"
        )
        require(
            (call.region, name) not in self.groups, "InvalidPlacementGroup.Duplicate", f"'{name}' exists."
        )
        self.groups[call.region, name] = call.tags_for("placement-group")
        return {"PlacementGroup": {"GroupName": name, "State": "available"}}

    def describe_placement_groups(self, call):
        self.stop_if_dry(call)
        names = [name for region, name in self.groups if region == call.region]
        found = [name for name in names if call.selects({"group-name": name}) and self.is_visible(name)]
        return {"PlacementGroups": [{"GroupName": name, "State": "available"} for name in found]}

    def delete_placement_group(self, call):
        self.stop_if_dry(call)
        name = call.params["GroupName"]
        require((call.region, name) in self.groups, "InvalidPlacementGroup.Unknown", f"'{name}' is unknown.")
        is_empty = all(vm.placement_group != name for vm in self.machines())
        require(is_empty, "InvalidPlacementGroup.InUse", f"The placement group '{name}' is in use.")
        del self.groups[call.region, name]
        return {}

    def reservation(self, region, reservation_id):
        found = self.reservations.get(reservation_id)
        is_here = found and found["AvailabilityZone"] in self.zones(region)
        require(is_here, "InvalidCapacityReservationId.NotFound", f"'{reservation_id}' does not exist")
        used = sum(vm.reservation == reservation_id for vm in self.machines())
        return found | {"AvailableInstanceCount": found["TotalInstanceCount"] - used}

    def describe_capacity_reservations(self, call):
        self.stop_if_dry(call)
        ids = call.params["CapacityReservationIds"]
        return {"CapacityReservations": [self.reservation(call.region, it) for it in ids]}
